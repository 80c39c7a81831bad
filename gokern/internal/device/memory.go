package device

import (
	"sync"
	"sync/atomic"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
)

// memory is a GPU's stream-ordered pool, and its accounts of other memory.
type memory struct {
	pool  retried[driver.Pool]
	dying atomic.Int64 // bytes that [Reap] has yet to free

	mutex   sync.Mutex
	managed int64    // bytes that are allocated, resident or not
	putOff  []*Block // released while their streams could not take the calls
}

func (g *GPU) pool() (driver.Pool, error) {
	// Mapping memory again costs milliseconds, so some is kept; most is left to the frameworks' allocators.
	return g.memory.pool.get(func() (driver.Pool, error) { return driver.NewPool(g.Ordinal, g.MemoryBytes/32) })
}

// Allocate returns memory for a stream's later work. Like all that follows, it belongs inside [GPU.Do].
func (g *GPU) Allocate(bytes int64, stream driver.Stream) (driver.Address, error) {
	if !g.Pools {
		return driver.Allocate(bytes)
	}
	pool, err := g.pool()
	if err != nil {
		return 0, err
	}
	return pool.Allocate(bytes, stream)
}

// Available returns the bytes that [GPU.Allocate] could have: those that are free on the GPU, or idle in the pool.
func (g *GPU) Available() (int64, error) {
	free, err := driver.Available()
	pool := g.memory.pool.value.Load()
	if err != nil || pool == nil {
		return free, err
	}
	idle, err := pool.Idle()
	return free + idle, err
}

// Free releases memory from [GPU.Allocate] behind the stream's work so far.
func (g *GPU) Free(address driver.Address, stream driver.Stream) error {
	if !g.Pools {
		return driver.Free(address)
	}
	return stream.Free(address)
}

type scratch struct {
	queue
	address driver.Address
}

// Scratch returns memory for one call, which releases it. In a graph capture, the graph allocates and frees it.
func (g *GPU) Scratch(bytes int64, stream driver.Stream) (Resource, error) {
	if state, _ := stream.Capture(); state == driver.Barred || (state == driver.Recording && !g.Pools) {
		return nil, fault.New(fault.Value, "the call needs scratch, which this graph capture keeps it from allocating")
	}
	address, err := g.Allocate(bytes, stream)
	return scratch{queue{g, stream}, address}, err
}

func (s scratch) Value() int64 { return int64(s.address) }

func (s scratch) Release(Reference) {
	_ = s.gpu.Do(func() error { return s.gpu.Free(s.address, s.stream) }) // there is nobody to tell
}

// DeviceBlock returns a block of device memory, for the home stream's later work.
func (g *GPU) DeviceBlock(bytes int64, home driver.Stream) (*Block, error) {
	g.retry()
	if state, _ := home.Capture(); g.Pools && state != driver.Live { // any error comes again below
		return nil, fault.New(fault.Value, "an Array cannot be allocated while a graph capture records or bars its "+
			"stream; make it beforehand, and pass it as out=")
	}
	address, err := g.Allocate(bytes, home)
	if err != nil {
		return nil, err
	}
	b := g.Borrow(address, home)
	if b.pooled = g.Pools; !b.pooled {
		b.remains = remains{free: func() error { return driver.Free(address) }, bytes: bytes}
	}
	return b, nil
}

// PinnedBlock returns a block of page-locked host memory.
func (g *GPU) PinnedBlock(bytes int64, home driver.Stream) (*Block, error) {
	address, err := driver.AllocatePinned(bytes)
	if err != nil {
		return nil, err
	}
	free := func() error { return driver.FreePinned(address) }
	return &Block{gpu: g, address: address, home: home, remains: remains{free: free, bytes: bytes}}, nil
}

// ManagedBlock returns a block of managed memory. Touching more of it than the GPU has free can hang the GPU, so that
// much is refused. Blocks that may not have migrated yet count against it.
func (g *GPU) ManagedBlock(bytes int64, home driver.Stream) (*Block, error) {
	g.memory.mutex.Lock()
	defer g.memory.mutex.Unlock()
	available, err := driver.Available()
	if err != nil {
		return nil, err
	}
	if available -= g.memory.managed; bytes > available {
		return nil, fault.New(fault.OutOfMemory, "%d bytes of managed memory are more than the %d that the GPU has free",
			bytes, max(available, 0))
	}
	address, err := driver.AllocateManaged(bytes)
	if err != nil {
		return nil, err
	}
	g.memory.managed += bytes
	free := func() error {
		err := driver.Free(address)
		g.memory.mutex.Lock()
		defer g.memory.mutex.Unlock()
		g.memory.managed -= bytes
		return err
	}
	return &Block{gpu: g, address: address, home: home, remains: remains{free: free, bytes: bytes}}, nil
}
