package device

import (
	"slices"
	"sync"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
)

// memory is a GPU's stream-ordered pool.
type memory struct {
	pool retried[driver.Pool]

	mutex   sync.Mutex
	waiting []block // freed while their stream could not take the call
}

type block struct {
	address driver.Address
	stream  driver.Stream
}

func (g *GPU) pool() (driver.Pool, error) {
	// Mapping memory again costs milliseconds, so some is kept; most is left to the frameworks' allocators.
	return g.memory.pool.get(func() (driver.Pool, error) { return driver.NewPool(g.Ordinal, g.MemoryBytes/32) })
}

// Allocate returns memory for a stream's later work.
func (g *GPU) Allocate(bytes int64, stream driver.Stream) (address driver.Address, err error) {
	err = g.Do(func() error {
		_ = g.release() // a failure to free must not fail an allocation
		if !g.Pools {
			address, err = driver.Allocate(bytes)
			return err
		}
		if state, _ := stream.Capture(); state == driver.Barred { // any error comes again below
			return fault.New(fault.Value, "new GPU memory needs the default stream, which the graph capture "+
				"in progress bars; pass out=, or capture on a non-blocking stream")
		}
		pool, err := g.pool()
		if err == nil {
			address, err = pool.Allocate(bytes, stream)
		}
		return err
	})
	return address, err
}

// Free releases memory behind a stream's work so far. The collector may call it in the middle of a graph
// capture, which it would break: the memory then waits for the next Allocate or Free.
func (g *GPU) Free(address driver.Address, stream driver.Stream) error {
	return g.Do(func() error { return g.release(block{address, stream}) })
}

func (g *GPU) release(blocks ...block) (err error) {
	g.memory.mutex.Lock()
	defer g.memory.mutex.Unlock()
	g.memory.waiting = slices.DeleteFunc(append(g.memory.waiting, blocks...), func(b block) bool {
		if state, _ := b.stream.Capture(); state != driver.Live {
			return false
		}
		if g.Pools {
			err = b.stream.Free(b.address)
		} else {
			err = driver.Free(b.address)
		}
		return true
	})
	return err
}
