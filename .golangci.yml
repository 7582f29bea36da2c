version: "2"
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, gocritic, misspell, nolintlint, revive, unconvert]
  exclusions:
    presets: [std-error-handling]
  settings:
    gocritic:
      disabled-checks: [appendAssign, exitAfterDefer]
formatters:
  enable: [gofmt]
