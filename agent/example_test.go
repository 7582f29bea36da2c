package agent_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// The two agents would usually be in two processes, on one host or two.
func Example() {
	ctx, config := context.Background(), agent.Config{Listen: "127.0.0.1:0"}
	prefill, decode := must(agent.New("prefill", config)), must(agent.New("decode", config))

	must(prefill.RegisterBytes([]byte("keys and values"), agent.WithLabel("kv")))
	blob := must(prefill.GetLocalMD()) // it can travel by any means

	buf := make([]byte, 15)
	local := must(decode.RegisterBytes(buf))
	peer := must(decode.LoadRemoteMD(blob))
	remote := must(decode.RemoteList(peer, "kv"))

	req := must(decode.CreateXferReq(xfer.Read, local, remote, peer, xfer.WithNotif([]byte("req-17"))))
	check(decode.PostXferReq(req))
	check(req.Wait(ctx))
	fmt.Printf("%s, by %s\n", buf, req.Path().Backend)

	note := must(prefill.WaitNotif(ctx))
	fmt.Printf("%s from %s\n", note.Msg, note.From)
	check(errors.Join(decode.Close(), prefill.Close()))
	// Output:
	// keys and values, by shm
	// req-17 from decode
}

// A paged cache is prepared once, and each request then names blocks by index.
func ExampleAgent_MakeXferReq() {
	a := must(agent.New("worker", agent.Config{Listen: "127.0.0.1:0"}))
	pages := []byte("AAAABBBBCCCC............")
	list := must(a.RegisterBytes(pages))

	runs := memreg.Runs{Kind: memreg.DRAM, Runs: []memreg.Run{{Addr: list.Descs[0].Addr, Len: 4, Stride: 4, Count: 6}}}
	local, remote := must(a.PrepStridedDlist(agent.Local, runs)), must(a.PrepStridedDlist(a.Name(), runs))

	req := must(a.MakeXferReq(xfer.Write, local, []int{2, 0}, remote, []int{3, 5}))
	check(a.PostXferReq(req))
	check(req.Wait(context.Background()))
	fmt.Printf("%s\n", pages)
	check(a.Close())
	// Output: AAAABBBBCCCCCCCC....AAAA
}
