package driver

// #cgo noescape gk_launch
// #cgo nocallback gk_launch
// #include "calls.h"
import "C"

import (
	"unsafe"

	"gorgonia.org/cu"
)

// Function is a kernel loaded into a context.
type Function struct {
	cu cu.Function
	Usage
}

// Module is a cubin loaded into a context, where it stays.
type Module struct{ cu cu.Module }

// Load loads a cubin into the current context.
func Load(cubin []byte) (Module, error) {
	module, err := cu.LoadData(string(cubin))
	return Module{module}, wrap("loading a kernel", err)
}

// Usage is what a kernel takes of a GPU.
type Usage struct {
	Registers  int64 // a thread
	Shared     int64 // static, in bytes
	MaxThreads int64 // in a block, as its registers and launch bounds allow
}

// Function returns a kernel, allowed as much dynamic shared memory as sharedLimit leaves beside its static
// share. Raising the limit once, rather than at each launch, lets threads launch it with different amounts.
func (m Module) Function(symbol string, sharedLimit int64) (Function, error) {
	function, err := m.cu.Function(symbol)
	attribute := func(which cu.FunctionAttribute) int64 {
		var value int
		if err == nil {
			value, err = function.Attribute(which)
		}
		return int64(value)
	}
	usage := Usage{attribute(cu.NumRegs), attribute(cu.SharedSizeBytes), attribute(cu.FnMaxThreadsPerBlock)}
	status := statusOf(err)
	if status == C.CUDA_SUCCESS {
		status = C.gk_allow_shared(handle(function), C.int(sharedLimit-usage.Shared))
	}
	return Function{function, usage}, check("loading a kernel", status)
}

// Resident returns how many blocks of a shape one multiprocessor holds at once.
func (f Function) Resident(threads, shared int64) (int64, error) {
	blocks, err := f.cu.MaxActiveBlocksPerMultiProcessor(int(threads), shared)
	return int64(blocks), wrap("computing a kernel's occupancy", err)
}

// Geometry is the shape of a launch.
type Geometry struct {
	Grid   [3]int64 `json:"grid"`
	Block  [3]int64 `json:"block"`
	Shared int64    `json:"shared_memory"` // dynamic, in bytes

	// Dependent lets the kernel start before the one ahead of it has ended (sm_90 and later).
	// The kernel must then run griddepcontrol.wait before it touches global memory.
	Dependent bool `json:"dependent"`

	// Cluster is how many consecutive blocks can reach each other's shared memory (sm_90 and later). Zero means one.
	Cluster int64 `json:"cluster"`

	// TensorMaps is how many descriptions of tensors lead the parameters. Launch encodes them in place.
	TensorMaps int64 `json:"-"`

	// Cooperative makes all blocks resident together, so that they can wait for each other.
	Cooperative bool `json:"-"`
}

// Threads returns the size of a block.
func (g *Geometry) Threads() int64 { return g.Block[0] * g.Block[1] * g.Block[2] }

// Launch queues f on a stream. params holds the kernel's parameters as C would lay them out.
// It enters the context itself, so it needs no [Context.Do].
func (c Context) Launch(f Function, g *Geometry, stream Stream, params []byte) error {
	geometry := C.gk_geometry{shared: C.uint(g.Shared), cluster: C.uint(g.Cluster), tensor_maps: C.uint(g.TensorMaps)}
	for i := range 3 {
		geometry.grid[i], geometry.block[i] = C.uint(g.Grid[i]), C.uint(g.Block[i])
	}
	if g.Dependent {
		geometry.dependent = 1
	}
	if g.Cooperative {
		geometry.cooperative = 1
	}
	// Given a void pointer, cgo would search all of the object that holds params for Go pointers, and panic.
	buffer := (*C.char)(unsafe.Pointer(unsafe.SliceData(params)))
	return check("launching a kernel",
		C.gk_launch(handle(c.cu), handle(f.cu), C.uintptr_t(stream), &geometry, buffer, C.size_t(len(params))))
}
