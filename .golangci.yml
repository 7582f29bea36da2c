version: "2"
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, gocritic, misspell, nolintlint, revive, unconvert]
  exclusions:
    presets: [std-error-handling]
  settings:
    gocritic:
      disabled-checks: [dupSubExpr, mapKey] # dupSubExpr trips on the code that cgo generates
formatters:
  enable: [gofmt]
