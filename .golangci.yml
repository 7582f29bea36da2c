version: "2"
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, gocritic, misspell, nolintlint, revive, unconvert]
  exclusions:
    presets: [std-error-handling]
    rules:
      - {path: cmd/libferry, linters: [revive], text: var-naming} # exported to C under these names
  settings:
    gocritic:
      disabled-checks: [dupSubExpr, mapKey] # dupSubExpr trips on the code that cgo generates
formatters:
  enable: [gofmt]
