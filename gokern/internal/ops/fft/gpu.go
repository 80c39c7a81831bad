package fft

import (
	"math"
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

// planGPU has cuFFT read x and write out where they lie if it can, and otherwise a dense copy in scratch. A copy
// does the scaling on its way.
func (j job) planGPU(b *ops.Builder, out ops.View) {
	scale, realIn := math.Pow(j.points(), -j.power), j.kind == ops.RealToComplex
	j.axes = slices.DeleteFunc(slices.Clone(j.axes), func(axis int) bool { return j.lengths[axis] == 1 })
	if len(j.axes) == 0 { // the transform of one point is that point
		convert(b, out, j.x, 1)
		return
	}

	if j.paired() {
		j.planAsComplex(b, out, scale)
		return
	}

	order := j.order(j.x.Layout)
	wanted := j.side(realIn, order)
	source := cropped(j.x, wanted.Shape)
	_, direct := j.describe(source, order)
	if !direct || source.Type != wanted.Type || !slices.Equal(source.Shape, wanted.Shape) || j.kind == ops.ComplexToReal {
		order = j.order(out.Layout)
		source = b.Scratch(j.side(realIn, order))
		convert(b, source, j.x, scale)
		scale = 1
		if j.kind == ops.ComplexToReal {
			j.clearIgnored(b, source)
		}
	}

	target := out
	if _, direct = j.describe(out, order); !direct {
		target = b.Scratch(tensor.Dense(out.Type, out.Shape, order))
	}

	j.transform(b, target, source, order)
	if !direct || scale != 1 {
		convert(b, out, target, scale)
	}
}

// paired reports whether cuFFT would transform two real signals as one complex signal. The rounding errors and NaNs of
// each would then reach the other.
func (j job) paired() bool {
	n := j.lengths[j.axes[0]]
	return j.kind != ops.ComplexToComplex && n%2 == 1 && j.lengths.Count() > n
}

// planAsComplex takes real signals through a complex transform. The inverse of half a spectrum, with the terms that
// stand for two doubled, has the signal as its real part.
func (j job) planAsComplex(b *ops.Builder, out ops.View, scale float64) {
	order := j.order(out.Layout)
	half := j.side(false, order).Shape
	j.kind = ops.ComplexToComplex
	source, target := b.Scratch(j.side(false, order)), b.Scratch(j.side(false, order))
	if j.inverse {
		convert(b, source, cropped(j.x, half), 2*scale)
		half[j.axes[0]] = 1
		convert(b, cropped(source, half), j.x, scale)
		j.clearIgnored(b, source)
	} else {
		convert(b, source, j.x, scale)
	}
	j.transform(b, target, source, order)
	convert(b, out, target, 1)
}

// transform adds cuFFT's step, between views that it can describe.
func (j job) transform(b *ops.Builder, target, source ops.View, order []int) {
	from, _ := j.describe(source, order)
	to, _ := j.describe(target, order)
	t := ops.Transform{Kind: j.kind, Double: target.Type.Part() == tensor.Float64, Rank: len(j.axes), Batch: 1, From: from, To: to,
		Dense: dense(source, order) && dense(target, order)}
	batch := len(order) - t.Rank
	for i, axis := range order {
		if i < batch {
			t.Batch *= j.lengths[axis]
		} else {
			t.Lengths[i-batch] = j.lengths[axis]
		}
	}
	b.FFT(ops.FFT{Transform: t, Inverse: j.inverse, In: source, Out: target})
}

// describe returns a view as cuFFT would, if it can. The batch is counted through in the given order.
func (j job) describe(v ops.View, order []int) (s ops.Signals, ok bool) {
	size, signal := v.Type.Size(), order[len(order)-len(j.axes):]
	inner, outer := signal[len(signal)-1], signal[0]
	if lo, _ := v.Extent(); lo < 0 || v.MaySelfOverlap() || v.Strides[inner] <= 0 {
		return s, false
	}
	s.Stride, s.Embed[0] = v.Strides[inner]/size, v.Shape[outer]
	// A real transform may overwrite a strided input, and reaches real numbers in aligned pairs.
	if j.kind != ops.ComplexToComplex && (s.Stride != 1 || v.Phase%(2*v.Type.Part().Size()) != 0) {
		return s, false
	}
	if outer != inner {
		if s.Embed[1] = v.Strides[outer] / v.Strides[inner]; s.Embed[1] < v.Shape[inner] || v.Strides[outer]%v.Strides[inner] != 0 {
			return s, false
		}
	}
	s.Distance = v.Shape[outer] * v.Strides[outer] / size // of a batch of one
	count := int64(1)
	for _, axis := range slices.Backward(order[:len(order)-len(signal)]) {
		if v.Shape[axis] > 1 && count == 1 {
			s.Distance = v.Strides[axis] / size
		} else if v.Shape[axis] > 1 && v.Strides[axis] != s.Distance*count*size {
			return s, false
		}
		count *= v.Shape[axis]
	}
	return s, true
}

func dense(v ops.View, order []int) bool {
	return v.SameElements(tensor.Dense(v.Type, v.Shape, order))
}

// clearIgnored zeroes the imaginary parts that no real signal's spectrum has: the first, and for an even length the last.
// torch ignores them, but cuFFT's result is undefined unless they are zero.
func (j job) clearIgnored(b *ops.Builder, spectrum ops.View) {
	axis, ends := j.axes[0], imaginary(spectrum)
	ends.Layout = ends.Clone()
	ends.Strides[axis] *= j.lengths[axis] / 2
	ends.Shape[axis] = 2 - j.lengths[axis]%2
	elementwise.Zero(b, ends)
}

// convert sets to = from × scale, cut or padded with zeros along each axis. A real array takes only real parts.
func convert(b *ops.Builder, to, from ops.View, scale float64) {
	from = cropped(from, to.Shape)
	filled := cropped(to, from.Shape)
	if zeroBeyond(b, to, from.Shape); from.Count() == 0 {
		return
	}
	widens := to.Type.IsComplex() && !from.Type.IsComplex()
	if to.Type.IsComplex() && from.Type.IsComplex() {
		filled.Layout, from.Layout = filled.Parts(), from.Parts()
	}
	filled.Type, from.Type = filled.Type.Part(), from.Type.Part()
	switch {
	case widens:
		elementwise.Widen(b, filled, imaginary(filled), from, scale)
	case scale == 1:
		elementwise.Copy(b, filled, from)
	default:
		elementwise.Map{Name: "fft_scale", Formula: "Mul", Compute: filled.Type}.Plan(b, filled, from.AsArg(), ops.Constant(scale))
	}
}

// zeroBeyond clears all of a view that lies outside a shape.
func zeroBeyond(b *ops.Builder, v ops.View, shape tensor.Shape) {
	v.Layout = v.Clone()
	for axis, kept := range shape {
		rest := v.With(v.Clone()).Moved(kept * v.Strides[axis])
		if rest.Shape[axis] -= kept; rest.Count() > 0 {
			elementwise.Zero(b, rest)
		}
		v.Shape[axis] = kept
	}
}

// cropped returns the part of a view that lies inside a shape.
func cropped(v ops.View, shape tensor.Shape) ops.View {
	v.Layout = v.Clone()
	for axis, length := range shape {
		v.Shape[axis] = min(v.Shape[axis], length)
	}
	return v
}

func imaginary(v ops.View) ops.View {
	v.Type = v.Type.Part()
	return v.Moved(v.Type.Size())
}
