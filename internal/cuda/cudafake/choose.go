package cudafake

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/topo"
)

// Env lists the fake GPUs that a test process sees, as in "0,1". It is "none" for a machine without CUDA.
const Env = "FERRY_TEST_FAKE_GPUS"

// Choose installs the fake, for this process and its children, unless there is
// a real GPU and Env is not set. It returns nil for the real one.
func Choose() *Driver {
	if os.Getenv(Env) == "" {
		if _, err := cuda.Open(); err != nil {
			_ = os.Setenv(Env, "0,1,2,3,4,5,6,7") // a valid name cannot fail
		}
	}
	return Inherit()
}

// Inherit makes the choice that a parent process has made, without starting CUDA.
func Inherit() *Driver {
	var visible []int
	for _, gpu := range strings.FieldsFunc(os.Getenv(Env), func(r rune) bool { return r == ',' }) {
		n, err := strconv.Atoi(gpu)
		if err != nil {
			cuda.Use(nil, errors.New("no NVIDIA driver"))
			return nil
		}
		visible = append(visible, n)
	}
	if visible == nil {
		return nil
	}
	d := New(visible...)
	cuda.Use(d, nil)
	topo.Use(d)
	return d
}
