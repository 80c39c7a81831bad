package loss

import (
	"cmp"
	"math"
	"slices"
	"sync"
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
	targets := values[int64](h, c.target)
	for lo, hi := range cpu.Steps(m.Scope, len(targets)) {
		for _, target := range targets[lo:hi] {
			if target != c.ignoreIndex && (target < 0 || target >= c.classes()) {
				return cmp.Or(h.err, fault.New(fault.Value, "target has %d, but the classes are 0 to %d and ignore_index is %d", target, c.classes()-1, c.ignoreIndex))
			}
			h.counted += ops.Bit(target != c.ignoreIndex)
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

// piece is how many of a row's elements a goroutine holds at a time.
const piece = 4096

// rowWorker computes in float64, whatever the type.
type rowWorker struct {
	cpu.Converter[float64]
	read, capped, exps cpu.Buffer[float64]
}

var rowWorkers sync.Pool

// row is one row's work. A softcap of zero is none, and a gradient without columns is not wanted.
type row struct {
	logits, gradient           cpu.Matrix
	target                     int64
	factor, smoothing, softcap float64
}

func (h *onCPU) rows(r rows) {
	targets, grads, losses := values[int64](h, r.target), values[float64](h, r.grad), cpu.Make[float64](h.m.Scope, r.target.Count())
	last, common := r.logits.Rank()-1, row{factor: r.scale}
	if r.count.Present() {
		common.factor /= float64(h.counted)
	}
	if r.smoothing.Kind != ops.None {
		common.smoothing = h.m.Float(r.smoothing)
	}
	if r.softcap.Kind != ops.None {
		common.softcap = h.m.Float(r.softcap)
	}
	logits, gradient := r.logits.WithAxis(last), r.gradient.Or(r.logits).WithAxis(last)
	h.do(func(m ops.Memory) error {
		return cpu.Each(m.Scope, &rowWorkers, int64(len(targets)), ops.CeilDiv(4*piece, r.logits.Shape[last]), func(w *rowWorker, i int64) {
			own := common
			if own.logits, own.target = m.Matrix(logits, i), targets[i]; grads != nil {
				own.factor *= grads[i]
			}
			if r.gradient.Present() {
				own.gradient = m.Matrix(gradient, i)
			}
			if own.target == r.ignoreIndex {
				w.clear(m.Scope, own.gradient)
			} else {
				losses[i] = w.loss(m.Scope, own)
			}
		})
	})
	if r.losses.Present() {
		move(h, r.losses, losses, true)
	}
}

func (w *rowWorker) clear(s *cpu.Scope, gradient cpu.Matrix) {
	for lo := int64(0); lo < gradient.Cols; lo += piece {
		s.Check()
		to := gradient.Part(0, lo, 1, piece)
		zeros := w.exps.Take(to.Cols)
		clear(zeros)
		w.Store(to, zeros)
	}
}

// piece returns the capped logits from lo on, and as much room beside them.
func (w *rowWorker) piece(r row, lo int64) (z, room []float64) {
	from := r.logits.Part(0, lo, 1, piece)
	if z = w.Read(w.read.Take(from.Cols), from); r.softcap != 0 {
		capped := w.capped.Take(from.Cols)
		for i, logit := range z {
			capped[i] = r.softcap * math.Tanh(logit/r.softcap)
		}
		z = capped
	}
	return z, w.exps.Take(from.Cols)
}

// loss also writes the gradient.
func (w *rowWorker) loss(s *cpu.Scope, r row) float64 {
	top, sum, total, ofTarget, classes := -math.MaxFloat64, 0.0, 0.0, 0.0, float64(r.logits.Cols)
	for lo := int64(0); lo < r.logits.Cols; lo += piece {
		s.Check()
		z, exps := w.piece(r, lo)
		if i := r.target - lo; i >= 0 && i < piece {
			ofTarget = z[i]
		}
		raised := max(top, vec.Max(z))
		vec.Affine(exps, z, raised, 1, 0)
		vec.Exp(exps, exps)
		part, _ := vec.Moments(exps, 0)
		if top, sum = raised, sum*math.Exp(top-raised)+part; r.smoothing != 0 {
			plain, _ := vec.Moments(z, 0)
			total += plain
		}
	}
	for lo := int64(0); lo < r.gradient.Cols; lo += piece {
		s.Check()
		z, found := w.piece(r, lo)
		vec.Affine(found, z, top, 1, 0)
		vec.Exp(found, found)
		vec.Affine(found, found, 0, r.factor/sum, -r.factor*r.smoothing/classes)
		if i := r.target - lo; i >= 0 && i < piece {
			found[i] -= r.factor * (1 - r.smoothing)
		}
		for i := 0; r.softcap != 0 && i < len(z); i++ {
			found[i] *= 1 - (z[i]/r.softcap)*(z[i]/r.softcap)
		}
		w.Store(r.gradient.Part(0, lo, 1, piece), found)
	}
	loss := top - ofTarget
	if r.smoothing != 0 {
		loss = (1-r.smoothing)*loss + r.smoothing*(top-total/classes)
	}
	return loss + math.Log(sum)
}
