package driver

// #include "calls.h"
import "C"

import (
	"gorgonia.org/cu"

	"gokern/gokern/internal/sim"
)

// Function is a kernel loaded into a context.
type Function struct {
	cu     cu.Function
	kernel *sim.Kernel // in place of that, on a simulated GPU
	Usage
}

// Module is a cubin loaded into a context, where it stays.
type Module struct {
	cu  cu.Module
	sim *sim.Module
}

// Load loads a cubin into the current context. A simulated GPU takes PTX, and the source as [sim.Load] does.
func Load(cubin []byte, source string) (Module, error) {
	if g := simulating(); g != nil {
		module, err := sim.Load(g, &simulatedMemory, string(cubin), source)
		return Module{sim: module}, err
	}
	module, err := cu.LoadData(string(cubin))
	return Module{cu: module}, wrap("loading a kernel", err)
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
	if m.sim != nil {
		kernel, err := m.sim.Kernel(symbol)
		if err != nil {
			return Function{}, err
		}
		return Function{kernel: kernel, Usage: Usage{Shared: kernel.Shared, MaxThreads: kernel.MaxThreads}}, nil
	}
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
	return Function{cu: function, Usage: usage}, check("loading a kernel", status)
}

// Variable returns where a __device__ or __constant__ variable is.
func (m Module) Variable(symbol string) (Address, error) {
	if m.sim != nil {
		address, err := m.sim.Variable(symbol)
		return Address(address), err
	}
	address, _, err := m.cu.Global(symbol)
	return Address(address), wrap("finding a variable", err)
}

// Resident returns how many blocks of a shape one multiprocessor holds at once.
func (f Function) Resident(threads, shared int64) (int64, error) {
	if g := simulating(); g != nil {
		return g.Resident(threads, f.Shared+shared, f.Registers), nil
	}
	blocks, err := f.cu.MaxActiveBlocksPerMultiProcessor(int(threads), shared)
	return int64(blocks), wrap("computing a kernel's occupancy", err)
}
