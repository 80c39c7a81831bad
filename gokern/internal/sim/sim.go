// Package sim runs PTX on the CPU, a warp at a time, and reports what is wrong with it and what makes it slow. It knows no
// operation, and nothing about time.
//
// A kernel is decoded once (link.go, decode.go) into a closure for each instruction. A launch (launch.go, schedule.go) gives
// turns to clusters, and those to warps, whose lanes may run apart (warp.go). Every access is checked against the memory
// that the launch was given (access.go), and against earlier accesses by the order that the program itself imposes
// (order.go, shadow.go). So a race is found whichever access the schedule puts first.
package sim

import (
	"encoding/binary"
	"slices"
	"sync"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/sim/ptx"
)

// GPU is the device that is simulated.
type GPU struct {
	Arch                    int // 10*major + minor
	SMs, ThreadsPerSM       int64
	BlocksPerSM             int64
	SharedPerBlock          int64
	MemoryBytes, CacheBytes int64
}

// GPUs have the limits of a T4, an A100, an A10, an L4, an H100 and an RTX 5090.
var GPUs = []GPU{
	{75, 40, 1024, 16, 64 << 10, 16 << 30, 4 << 20},
	{80, 108, 2048, 32, 163 << 10, 80 << 30, 40 << 20},
	{86, 72, 1536, 16, 99 << 10, 24 << 30, 6 << 20},
	{89, 58, 1536, 24, 99 << 10, 24 << 30, 48 << 20},
	{90, 132, 2048, 32, 227 << 10, 80 << 30, 50 << 20},
	{120, 170, 1536, 24, 99 << 10, 32 << 30, 96 << 20},
}

// Resident returns how many blocks a multiprocessor holds at once. Zero registers are unknown ones.
func (g *GPU) Resident(threads, shared, registers int64) int64 {
	warps, reserved := (threads+31)/32, int64(0)
	if g.Arch >= 80 {
		reserved = reservedShared
	}
	blocks := min(g.BlocksPerSM, g.ThreadsPerSM/32/warps, (g.SharedPerBlock+reserved)/max(alignUp(shared+reserved, 128), 1))
	if registers > 0 { // each quarter of the register file holds whole warps
		blocks = min(blocks, 16384/alignUp(32*registers, 256)*4/warps)
	}
	return blocks
}

func alignUp[T int | int64 | uint64](n, multiple T) T {
	return (n + multiple - 1) / multiple * multiple
}

// Module is PTX that has been loaded, with its global variables.
type Module struct {
	gpu       *GPU
	memory    *Memory
	syntax    *ptx.Module
	source    string
	addresses map[*ptx.Variable]uint64
	kernels   sync.Map // by name, to a func() (*Kernel, error)
}

// variableGap keeps an overrun of one variable out of the next.
const variableGap = 256

// Load parses a module. Reports give lines of the file whose name ends in source, where code of other files has been
// inlined into that one. With no source, they give the innermost line.
func Load(gpu *GPU, memory *Memory, text, source string) (*Module, error) {
	syntax, err := ptx.Parse(text)
	if err != nil {
		return nil, fault.New(fault.CUDA, "the simulator cannot read %v", err)
	}
	m := &Module{gpu: gpu, memory: memory, syntax: syntax, source: source, addresses: map[*ptx.Variable]uint64{}}
	for _, f := range syntax.Functions {
		guardSpeculatedLoads(f)
	}
	var parts []part
	var size uint64
	for _, v := range syntax.Variables {
		if v.Space != "shared" && !v.Extern {
			size = alignUp(size, uint64(max(v.Align, variableGap)))
			parts = append(parts, part{size, uint64(v.Size), v})
			size += uint64(v.Size) + variableGap
		}
	}
	if parts == nil {
		return m, nil
	}
	a, err := memory.allocate(int64(size), gpu, parts)
	if err != nil {
		return nil, err
	}
	for _, p := range parts {
		m.addresses[p.variable] = a.base + p.offset
	}
	for _, p := range parts {
		if err := m.initialise(p.variable, a.data[p.offset:]); err != nil {
			memory.Free(uintptr(a.base))
			return nil, err
		}
	}
	return m, nil
}

func (m *Module) initialise(v *ptx.Variable, data []byte) error {
	for i, o := range v.Initial {
		value, known := o.Value, o.Kind == ptx.Integer || o.Kind == ptx.Float32 && v.Element == 4 || o.Kind == ptx.Float64 && v.Element == 8
		switch o.Kind {
		case ptx.Symbol:
			value, known = m.addresses[o.Variable]
			value += o.Value
		case ptx.Procedure:
			value, known = m.functionAddress(o.Function), true
		}
		if !known {
			return fault.New(fault.CUDA, "the simulator cannot initialise %s", v.Name)
		}
		copy(data[i*v.Element:][:v.Element], binary.LittleEndian.AppendUint64(nil, value))
	}
	return nil
}

// Variable returns where a global or constant variable is.
func (m *Module) Variable(name string) (uint64, error) {
	for v, address := range m.addresses {
		if v.Name == name {
			return address, nil
		}
	}
	return 0, fault.New(fault.CUDA, "the PTX has no variable %s", name)
}

func (m *Module) functionAddress(f *ptx.Function) uint64 {
	return codeWindow + 16*uint64(slices.Index(m.syntax.Functions, f))
}

// Kernel decodes a kernel and all that it may call, once. The error names any instruction that the simulator lacks.
func (m *Module) Kernel(name string) (*Kernel, error) {
	once, _ := m.kernels.LoadOrStore(name, sync.OnceValues(func() (*Kernel, error) { return m.link(name) }))
	return once.(func() (*Kernel, error))()
}
