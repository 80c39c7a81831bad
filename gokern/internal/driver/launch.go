package driver

// #cgo noescape gk_run_launch
// #cgo nocallback gk_run_launch
// #include "calls.h"
// #include "launch.h"
import "C"

import "unsafe"

// Geometry is the shape of a launch.
type Geometry struct {
	Grid   [3]int64 `json:"grid"`
	Block  [3]int64 `json:"block"`
	Shared int64    `json:"shared_memory"` // dynamic, in bytes

	// Dependent lets the kernel start before the one ahead of it has ended (sm_90 and later).
	// The kernel must then run griddepcontrol.wait before it touches global memory.
	Dependent bool `json:"dependent"`

	// Cluster is how many consecutive blocks can reach each other's shared memory (sm_90 and later). Zero means one.
	// [ClusterOf] gives the value for more axes than the first.
	Cluster int64 `json:"cluster"`

	// TensorMaps is how many descriptions of tensors lead the parameters. Launch encodes them in place.
	TensorMaps int64 `json:"-"`

	// Cooperative makes all blocks resident together, so that they can wait for each other.
	Cooperative bool `json:"-"`
}

// ClusterOf returns the Cluster of a [Geometry] for three sizes. Its second and third bytes count the further rows and layers.
func ClusterOf(sizes [3]int64) int64 { return sizes[0] | (sizes[1]-1)<<8 | (sizes[2]-1)<<16 }

// Threads returns the size of a block.
func (g *Geometry) Threads() int64 { return g.Block[0] * g.Block[1] * g.Block[2] }

// Launch is a launch that is being written. Go may leave a call's last one in its C caller's memory, for that caller to
// run on the way out: that saves entering C and Go once more, which is a twentieth of a small call's time.
type Launch struct{ c C.gk_launch }

// Params returns the space for the kernel's parameters, laid out as C would.
func (l *Launch) Params() []byte {
	return (*[C.GK_MAX_PARAM_BYTES]byte)(unsafe.Pointer(&l.c.params))[:]
}

// Set fills in the rest. starts has each parameter's offset, and then the end of the last.
func (l *Launch) Set(context Context, f Function, g *Geometry, stream Stream, starts ...uint16) {
	c := &l.c
	c.context, c.function, c.stream = handle(context.cu), handle(f.cu), C.uintptr_t(stream)
	c.gpu = C.int(context.ordinal)
	for i := range 3 {
		c.grid[i], c.block[i] = C.uint(g.Grid[i]), C.uint(g.Block[i])
	}
	c.shared, c.cluster, c.tensor_maps = C.uint(g.Shared), C.uint(g.Cluster), C.uint(g.TensorMaps)
	c.dependent, c.cooperative, c.count = 0, 0, C.uint(len(starts)-1)
	if g.Dependent {
		c.dependent = 1
	}
	if g.Cooperative {
		c.cooperative = 1
	}
	for i, start := range starts {
		c.starts[i] = C.uint16_t(start)
	}
}

// Run queues the kernel. It enters the context itself, so it needs no [Context.Do].
func (l *Launch) Run() error { return LaunchError(int(C.gk_run_launch(&l.c))) }

// LaunchError returns the error for what gk_run_launch returned.
func LaunchError(status int) error { return check("launching a kernel", C.CUresult(status)) }
