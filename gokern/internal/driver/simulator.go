package driver

// static __thread int gk_simulating;
// static int gk_is_simulating(void) { return gk_simulating; }
// static int gk_simulate(int on) { int was = gk_simulating; gk_simulating = on; return was; }
// #include "calls.h"
// #include "launch.h"
import "C"

import (
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/sim"
)

// A simulated GPU needs no driver. While its context is current, this package's calls go to package sim. Its memory is the
// host's, and its work is done by the time the call returns, so all its streams are the default one and its events are empty.

// Simulators is what a simulated GPU's ordinal has above its architecture. Python's Operand has the same number.
const Simulators = 10000

// Simulated returns the GPU that an ordinal stands for, or nil if that is not a simulated one.
func Simulated(ordinal int) *sim.GPU {
	if i := slices.IndexFunc(sim.GPUs, func(g sim.GPU) bool { return Simulators+g.Arch == ordinal }); i >= 0 {
		return &sim.GPUs[i]
	}
	return nil
}

var (
	simulatedMemory sim.Memory  // of all of them
	everSimulated   atomic.Bool // spares a process that has only real GPUs from asking
)

// simulating returns the GPU whose context is current, if that is a simulated one.
func simulating() *sim.GPU {
	if !everSimulated.Load() {
		return nil
	}
	return Simulated(int(C.gk_is_simulating()))
}

// simulate makes a simulated GPU current, or none, on a locked thread. It returns the ordinal that was.
func simulate(ordinal int) int { return int(C.gk_simulate(C.int(ordinal))) }

func describeSimulated(g *sim.GPU) Properties {
	p := Properties{
		Name: fmt.Sprint("simulated sm_", g.Arch), Arch: g.Arch, Actual: g.Arch, SMs: g.SMs, ThreadsPerSM: g.ThreadsPerSM,
		SharedPerBlock: g.SharedPerBlock, L2Bytes: g.CacheBytes, MemoryBytes: g.MemoryBytes, Cluster: 1, Simulated: true,
	}
	if g.Arch >= 90 {
		p.Cluster = PortableCluster
	}
	return p
}

func allocateSimulated(g *sim.GPU, bytes int64) (Address, error) {
	address, err := simulatedMemory.Allocate(bytes, g)
	return Address(address), err
}

func freeSimulated(a Address) error {
	simulatedMemory.Free(uintptr(a))
	return nil
}

func copySimulated(to, from Address, bytes int64) error {
	copy(unsafe.Slice((*byte)(to.Pointer()), bytes), unsafe.Slice((*byte)(from.Pointer()), bytes))
	return nil
}

// SimulatedLaunches counts them, so that a benchmark can tell when it has nothing to time.
var SimulatedLaunches atomic.Int64

// Simulate runs a kernel of a simulated GPU to its end. params and starts are as a [Launch] has them.
func (f Function) Simulate(g *Geometry, params []byte, starts []uint16, options sim.Options) (*sim.Findings, error) {
	SimulatedLaunches.Add(1)
	for i := range g.TensorMaps {
		if err := encodeSimulated(params[i*sim.TensorMapBytes:][:sim.TensorMapBytes]); err != nil {
			return nil, fault.New(fault.CUDA, "a tensor map cannot be encoded: %v", err)
		}
	}
	l := sim.Launch{Grid: g.Grid, Block: g.Block, Shared: g.Shared, Cooperative: g.Cooperative, Options: options}
	if l.Registers = f.Registers; g.Cluster > 1 {
		l.Cluster = [3]int64{g.Cluster & 255, 1 + g.Cluster>>8&255, 1 + g.Cluster>>16}
	}
	for i, end := range starts[1:] {
		l.Params = append(l.Params, params[starts[i]:end])
	}
	return f.kernel.Run(l)
}

// encodeSimulated is encode_tensor_map of launch.c.
func encodeSimulated(place []byte) error {
	t := *(*C.gk_tensor)(unsafe.Pointer(&place[0]))
	if t.box[0] == 0 || t.box[1] == 0 {
		return nil
	}
	m := sim.TensorMap{
		Address: uint64(t.address), Box: [5]uint16{uint16(t.box[0]), uint16(t.box[1]), 1}, Steps: [5]uint8{1, 1, 1, 1},
		Rank: 3, Type: uint8(t._type), Swizzle: uint8(t.swizzle), Im2col: t.steps[0] != 0,
	}
	for i, size := range t.shape {
		m.Shape[i] = uint64(size)
	}
	for i, stride := range t.strides {
		m.Strides[i] = uint64(stride)
	}
	for i := 0; m.Im2col && i < len(t.steps); i++ {
		m.Rank, m.Lower[i], m.Upper[i], m.Steps[1+i] = 4, int16(t.lower[i]), int16(t.upper[i]), uint8(t.steps[i])
	}
	return m.Encode(place)
}
