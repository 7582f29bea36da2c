// Package ranks starts the processes of an example on this host, as a job launcher would.
package ranks

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"

	"github.com/ferryxfer/ferry/group"
)

// Check ends the process on an error.
func Check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Must is Check for a call with a result.
func Must[T any](v T, err error) T {
	Check(err)
	return v
}

// Run calls work in each of size processes. Under a launcher that sets RANK,
// WORLD_SIZE, MASTER_ADDR and MASTER_PORT, it is one of them.
func Run(size int, work func(context.Context, *group.Group)) {
	log.SetFlags(0)
	if os.Getenv("RANK") == "" {
		launch(size)
		return
	}
	ctx := context.Background()
	g := Must(group.Join(ctx, group.Config{
		Rank: Must(strconv.Atoi(os.Getenv("RANK"))), Size: Must(strconv.Atoi(os.Getenv("WORLD_SIZE"))),
		Addr: net.JoinHostPort(os.Getenv("MASTER_ADDR"), os.Getenv("MASTER_PORT")),
	}))
	work(ctx, g)
	Check(g.Close())
}

func launch(size int) {
	if size < 1 || size > 64 {
		log.Fatalf("%d ranks: use 1 to 64", size)
	}
	free := Must(net.Listen("tcp", "127.0.0.1:0"))
	Check(free.Close())
	env := append(os.Environ(), "FERRY_LISTEN=127.0.0.1:0", "FERRY_SECRET="+rand.Text(),
		"MASTER_ADDR=127.0.0.1", fmt.Sprint("MASTER_PORT=", free.Addr().(*net.TCPAddr).Port), fmt.Sprint("WORLD_SIZE=", size))
	var children []*exec.Cmd
	for rank := range size {
		child := exec.Command(Must(os.Executable()), os.Args[1:]...)
		child.Env, child.Stdout, child.Stderr = append(slices.Clip(env), fmt.Sprint("RANK=", rank)), os.Stdout, os.Stderr
		child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		Check(child.Start())
		children = append(children, child)
	}
	var err error
	for _, child := range children {
		err = errors.Join(err, child.Wait())
	}
	Check(err)
}
