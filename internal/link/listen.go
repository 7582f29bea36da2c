package link

import (
	"container/list"
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"
)

// maxStrangers bounds the memory of connections that have not shown the token.
// The oldest makes way, so that idle ones cannot lock real peers out.
const maxStrangers = 2048

// Serve accepts connections until ctx ends, and then closes l. It calls handle,
// in a goroutine of its own, for each one that authenticates; handle's context
// ends timeout after the connection arrived. It returns when all handlers have.
func (id *Identity) Serve(ctx context.Context, l net.Listener, timeout time.Duration, log *slog.Logger, handle func(context.Context, *Conn)) {
	var (
		handlers  sync.WaitGroup
		mu        sync.Mutex
		strangers list.List
		logged    time.Time
	)
	defer handlers.Wait()
	closed := make(chan struct{})
	context.AfterFunc(ctx, func() {
		_ = l.Close() // Accept reports it
		close(closed)
	})
	for {
		sock, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			<-closed
			return
		} else if err != nil { // out of descriptors, for example
			if time.Since(logged) > time.Minute {
				logged = time.Now()
				log.Error("ferry: cannot accept connections", "error", err)
			}
			time.Sleep(10 * time.Millisecond)
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, timeout)
		mu.Lock()
		if strangers.Len() == maxStrangers {
			strangers.Remove(strangers.Front()).(context.CancelFunc)()
		}
		entry := strangers.PushBack(cancel)
		mu.Unlock()
		handlers.Go(func() {
			defer cancel()
			c, err := id.server(ctx, sock)
			mu.Lock()
			strangers.Remove(entry)
			mu.Unlock()
			if err == nil {
				handle(ctx, c)
			}
		})
	}
}
