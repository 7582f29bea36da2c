// Package tests holds the conformance suite that every backend runs, and the
// tests that need several processes or injected faults.
//
// They use a real GPU where there is one, and otherwise a fake driver with
// eight. FERRY_TEST_FAKE_GPUS, a list such as "0,1", selects the fake anyway.
package tests
