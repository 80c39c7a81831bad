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
type Function struct{ cu cu.Function }

// Load loads a cubin into the current context for good, and returns the named kernel, allowed as much
// dynamic shared memory as sharedLimit leaves beside its static share.
func Load(cubin []byte, name string, sharedLimit int64) (Function, error) {
	module, err := cu.LoadData(string(cubin))
	if err != nil {
		return Function{}, wrap("loading a kernel", err)
	}
	function, err := module.Function(name)
	var static int
	if err == nil {
		static, err = function.Attribute(cu.SharedSizeBytes)
	}
	status := statusOf(err)
	if status == C.CUDA_SUCCESS {
		status = C.gk_allow_shared(handle(function), C.int(sharedLimit)-C.int(static))
	}
	if status != C.CUDA_SUCCESS {
		_ = module.Unload() // the first error is the one to report
	}
	return Function{function}, check("loading a kernel", status)
}

// Geometry is the shape of a launch.
type Geometry struct {
	Grid   [3]int64 `json:"grid"`
	Block  [3]int64 `json:"block"`
	Shared int64    `json:"shared_memory"` // dynamic, in bytes

	// Dependent lets the kernel start before the one ahead of it has ended (sm_90 and later).
	// The kernel must then run griddepcontrol.wait before it touches global memory.
	Dependent bool `json:"dependent"`
}

// Launch queues f on a stream. params holds the kernel's parameters as C would lay them out.
// It enters the context itself, so it needs no [Context.Do].
func (c Context) Launch(f Function, g *Geometry, stream Stream, params []byte) error {
	geometry := C.gk_geometry{shared: C.uint(g.Shared)}
	for i := range 3 {
		geometry.grid[i], geometry.block[i] = C.uint(g.Grid[i]), C.uint(g.Block[i])
	}
	if g.Dependent {
		geometry.dependent = 1
	}
	// Given a void pointer, cgo would search all of the object that holds params for Go pointers, and panic.
	buffer := (*C.char)(unsafe.Pointer(unsafe.SliceData(params)))
	return check("launching a kernel",
		C.gk_launch(handle(c.cu), handle(f.cu), C.uintptr_t(stream), &geometry, buffer, C.size_t(len(params))))
}
