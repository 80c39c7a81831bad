package loss

import (
	"cmp"
	"slices"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

type onCPU struct {
	m       ops.Memory
	counted int64 // the targets that are not ignored
	err     error
}

func newOnCPU(m ops.Memory) *onCPU {
	m.Buffers = slices.Clip(m.Buffers)
	return &onCPU{m: m}
}

func (c call) runOnCPU(m ops.Memory, steps func(call, backEnd)) error {
	h := newOnCPU(m)
	targets, classes, ignored := values[int64](h, c.target), c.classes(), c.ignoreIndex
	for lo, hi := range cpu.Steps(m.Scope, len(targets)) {
		for _, target := range targets[lo:hi] {
			if target != ignored && (target < 0 || target >= classes) {
				return cmp.Or(h.err, fault.New(fault.Value, "target has %d, but the classes are 0 to %d and ignore_index is %d", target, classes-1, ignored))
			}
			h.counted += ops.Bit(target != ignored)
		}
	}
	steps(c, h)
	return h.err
}

func (h *onCPU) do(task ops.Task) {
	if h.err == nil {
		h.err = task(h.m)
	}
}

// move converts between an array and a slice that has its elements in row-major order.
func move[T vec.Number](h *onCPU, v ops.View, all []T, toArray bool) {
	if len(all) == 0 {
		return
	}
	to, from := cpu.Array{Data: unsafe.Pointer(&all[0]), Layout: tensor.Dense(vec.TypeOf[T](), v.Shape, nil), Scope: h.m.Scope}, h.m.Array(v)
	if toArray {
		to, from = from, to
	}
	h.do(func(ops.Memory) error { return cpu.Convert(to, from) })
}

// values returns an array's elements, or nil if it is not present.
func values[T vec.Number](h *onCPU, v ops.View) (all []T) {
	if v.Present() {
		all = cpu.Make[T](h.m.Scope, v.Count())
		move(h, v, all, false)
	}
	return all
}

func (h *onCPU) scratch(t tensor.DType, shape ...int64) ops.View {
	v := ops.View{Layout: tensor.Dense(t, slices.Clone(shape), nil), Buffer: len(h.m.Buffers)}
	h.m.Buffers = append(h.m.Buffers, unsafe.Pointer(&cpu.Make[uint64](h.m.Scope, v.Bytes()/8+1)[0]))
	return v
}

func (h *onCPU) copy(to, from ops.View) {
	h.do(func(m ops.Memory) error { return cpu.Convert(m.Array(to), m.Array(from)) })
}

func (h *onCPU) fill(v ops.View, value float64) {
	h.do(func(m ops.Memory) error { return cpu.Convert(m.Array(v), cpu.Scalar(&value)) })
}

func (h *onCPU) ones(v ops.View) { h.fill(v, 1) }

func (h *onCPU) linear(out ops.View, args []ops.Arg) { h.do(matmul.Linear.CPU(args, []ops.View{out})) }

func (h *onCPU) layer(c call, _ ops.View, _ int64) layer { return logits{h, c} }

func (h *onCPU) product(p matmul.Partial) { h.do(p.OnCPU) }

func (h *onCPU) chunk(tokens, most int64) int64 { return min(tokens, most, 1024) }

func (h *onCPU) total(c call, out, losses ops.View) {
	total := float64(h.counted)
	if losses.Present() {
		all, sum := values[float64](h, losses), 0.0
		for lo, hi := range cpu.Steps(h.m.Scope, len(all)) {
			part, _ := vec.Moments(all[lo:hi], 0)
			sum += part
		}
		if total = sum / total; c.reduction == "sum" {
			total = sum
		}
	}
	h.fill(out, total)
}
