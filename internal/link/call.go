package link

import (
	"bytes"
	"context"
	"errors"
	"sync"
)

// maxCalls bounds the unanswered calls of each method. Methods do not share
// the bound, because a call of one may be waiting for a call of another.
const maxCalls = 16

type calls struct {
	mu      sync.Mutex
	last    uint64
	pending map[uint64]*call
	slots   map[uint8]chan struct{}
	serving [256]uint8
}

type call struct {
	method    uint8
	reply     chan Frame
	abandoned bool
}

// Call sends f's Method, Body and Files, and waits for the reply.
func (l *Link) Call(ctx context.Context, f Frame) (Frame, error) {
	c := &l.calls
	c.mu.Lock()
	if c.pending == nil {
		c.pending, c.slots = map[uint64]*call{}, map[uint8]chan struct{}{}
	}
	slot := c.slots[f.Method]
	if slot == nil {
		slot = make(chan struct{}, maxCalls)
		c.slots[f.Method] = slot
	}
	c.mu.Unlock()

	me := &call{method: f.Method, reply: make(chan Frame, 1)}
	for {
		var err error
		select {
		case slot <- struct{}{}:
			c.mu.Lock()
			c.last++
			f.Kind, f.ID, c.pending[c.last] = kindCall, c.last, me
			c.mu.Unlock()
			l.Send(f)
			slot, f.Files = nil, nil
			continue
		case reply := <-me.reply:
			return reply, nil
		case <-ctx.Done():
			err = context.Cause(ctx)
		case <-l.ctx.Done():
			err = context.Cause(l.ctx)
		}
		CloseFiles(f.Files...)
		c.mu.Lock()
		me.abandoned = true
		c.mu.Unlock()
		if len(me.reply) > 0 {
			return <-me.reply, nil
		}
		return Frame{}, err
	}
}

func (c *calls) answer(f Frame) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	waiting := c.pending[f.ID]
	if waiting == nil {
		CloseFiles(f.Files...)
		return errors.New("a reply to no call")
	}
	delete(c.pending, f.ID)
	<-c.slots[waiting.method]
	if waiting.abandoned {
		CloseFiles(f.Files...)
		return nil
	}
	f.Body = bytes.Clone(f.Body)
	waiting.reply <- f
	return nil
}

func (l *Link) serve(f Frame) error {
	c := &l.calls
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.serving[f.Method] == maxCalls {
		CloseFiles(f.Files...)
		return errors.New("too many calls at once")
	}
	c.serving[f.Method]++
	f.Body = bytes.Clone(f.Body)
	l.running.Go(func() {
		reply := l.handler.Serve(f)
		c.mu.Lock()
		c.serving[f.Method]--
		c.mu.Unlock()
		if l.ctx.Err() != nil { // from here on, only the goodbye speaks for us
			CloseFiles(reply.Files...)
			return
		}
		reply.Kind, reply.ID = kindReply, f.ID
		l.Send(reply)
	})
	return nil
}
