package matmul

import (
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// job is a checked call: out = activation(a bᵀ + bias) + residual, for each index of the batch.
//
// Every view has the batch's axes and two more, with strides of zero where it is broadcast. a is (..., m, k), b is
// (..., n, k), and the others are (..., m, n). One that the call lacks has an Invalid type. Only k may be zero.
type job struct {
	name                      string
	out, a, b, bias, residual ops.View
	activation                string    // a key of activations, or empty
	im2col                    *Im2col   // if set, what a stands for
	joined                    joined    // if it has layers, what b stands for, or a in the transpose
	fusion                    *Fusion   // if set, what takes the place of out
	tf32                      bool      // float32 operands may be rounded to TF32
	tf32x3                    bool      // or be split in two TF32 parts
	blocking                  *blocking // if set, the tile that was chosen together with a split of k
	lastK                     int64     // if not zero, the first axis is the splits of a longer k, and the last has so many terms
}

func newJob(name string, c call, out ops.View, tf32 bool) job {
	j := job{name: name, activation: c.activation.Text, tf32: tf32 && out.Type == tensor.Float32}
	likeOut := func(v ops.View) ops.View {
		v = v.With(v.BroadcastTo(out.Shape))
		if c.b.Rank() == 1 {
			v = v.WithAxis(v.Rank())
		}
		if c.a.Rank() == 1 {
			v = v.WithAxis(v.Rank() - 1)
		}
		return v
	}
	j.out, j.bias, j.residual = likeOut(out), likeOut(c.bias.View), likeOut(c.residual.View)
	inBatch := func(v ops.View) ops.View {
		return v.With(v.BroadcastTo(slices.Concat(batch(j.out), tensor.Shape{rows(v), columns(v)})))
	}
	a, b := c.matrices()
	j.a, j.b = inBatch(a), inBatch(b)
	ops.FoldIntoRows(&j.b, &j.out, &j.a, &j.bias, &j.residual)
	return j
}

func (j job) m() int64 { return rows(j.out) }
func (j job) n() int64 { return columns(j.out) }
func (j job) k() int64 { return columns(j.a) }

// transposed returns the job that computes the transpose, into the same memory.
func (j job) transposed() job {
	j.a, j.b, j.joined.alongM = j.b, j.a, !j.joined.alongM
	j.out, j.bias, j.residual = transpose(j.out), transpose(j.bias), transpose(j.residual)
	return j
}

func present(v ops.View) bool       { return v.Type != tensor.Invalid }
func batch(v ops.View) tensor.Shape { return slices.Clone(v.Shape[:v.Rank()-2]) }
func rows(v ops.View) int64         { return v.Shape[v.Rank()-2] }
func columns(v ops.View) int64      { return v.Shape[v.Rank()-1] }
func rowStride(v ops.View) int64    { return v.Strides[v.Rank()-2] }
func columnStride(v ops.View) int64 { return v.Strides[v.Rank()-1] }

func transpose(v ops.View) ops.View {
	l := v.Clone()
	slices.Reverse(l.Shape[l.Rank()-2:])
	slices.Reverse(l.Strides[l.Rank()-2:])
	return v.With(l)
}
