// Alltoall exchanges shards of uneven sizes among processes, as the dispatch of a
// mixture of experts does, and checks every byte.
package main

import (
	"bytes"
	"context"
	"flag"
	"log"
	"math/rand/v2"
	"time"

	"github.com/docker/go-units"

	"github.com/ferryxfer/ferry/examples/ranks"
	"github.com/ferryxfer/ferry/group"
	"github.com/ferryxfer/ferry/memreg"
)

var (
	size    = flag.Int("ranks", 4, "the number of processes")
	largest = flag.String("max", "8MiB", "the largest shard")
)

// shard is what one rank sends to another. Both can work it out, and some are empty.
func shard(from, to int, most int64) []byte {
	random := rand.NewChaCha8([32]byte{byte(from), byte(to)})
	data := make([]byte, rand.New(random).Int64N(most+1)*int64(min((from+2*to)%5, 1)))
	ranks.Must(random.Read(data))
	return data
}

func main() {
	flag.Parse()
	most, err := units.RAMInBytes(*largest)
	if err != nil || most < 0 || most > 1<<30 {
		log.Fatalf("-max %q: give a size of up to 1GiB", *largest)
	}
	ranks.Run(*size, func(ctx context.Context, g *group.Group) {
		var send, recv []memreg.List
		var got [][]byte
		for rank := range g.Size() {
			got = append(got, make([]byte, len(shard(rank, g.Rank(), most))))
			send = append(send, ranks.Must(g.Agent().RegisterBytes(shard(g.Rank(), rank, most))))
			recv = append(recv, ranks.Must(g.Agent().RegisterBytes(got[rank])))
		}
		ranks.Check(g.Barrier(ctx))
		start, total := time.Now(), 0
		ranks.Check(g.AllToAllV(ctx, send, recv))
		took := time.Since(start)
		for rank := range got {
			if total += len(got[rank]); !bytes.Equal(got[rank], shard(rank, g.Rank(), most)) {
				log.Fatalf("rank %d: the shard from rank %d is wrong", g.Rank(), rank)
			}
		}
		log.Printf("rank %d: checked %s, received in %v", g.Rank(), units.BytesSize(float64(total)), took.Round(time.Microsecond))
	})
}
