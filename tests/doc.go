// Package tests runs the conformance suite on every built-in route, and holds the
// tests that need several processes or injected faults.
//
// They use a real GPU where there is one, and otherwise a fake driver with
// eight. FERRY_TEST_FAKE_GPUS, a list such as "0,1", selects the fake anyway.
package tests
