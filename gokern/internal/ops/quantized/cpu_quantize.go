package quantized

import (
	"math"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// Every operation here is rounded as in the GPU's kernel, so that the two give the same bytes.

// overflows is the least magnitude that each type rounds to infinity.
var overflows = map[tensor.DType]float64{
	tensor.Float16: 65520, tensor.BFloat16: 0x1.ffp127, tensor.Float32: math.Inf(1), tensor.Float64: math.Inf(1),
}

func (w weight) quantize(m ops.Memory, from ops.View) error {
	if w.product() == tensor.Float64 {
		return quantizeIn[float64](&w, m, from)
	}
	return quantizeIn[float32](&w, m, from)
}

func quantizeIn[T vec.Float](w *weight, m ops.Memory, from ops.View) error {
	height := min(slabRows, w.n)
	return w.eachSlabIn((w.product().Size()+height)*w.k, m, func() func(slab) {
		q := &quantizer[T]{scope: m.Scope, overflow: T(overflows[w.dtype])}
		buffer, codes := cpu.Make[T](m.Scope, w.k), cpu.Make[uint8](m.Scope, height*w.k)
		return func(s slab) {
			cpu.Clear(m.Scope, s.bytes[s.codeBytes():])
			source := s.part(m, from)
			for row := range s.height {
				values := q.LoadRow(m.Scope, buffer, source.Part(row, 0, 1, w.k))
				for group := range w.groups() {
					lo, hi := group*w.group, min((group+1)*w.group, w.k)
					q.round(codes[row*w.k:][lo:hi], values[lo:hi], s.record(group), row)
				}
			}
			span := cpu.Span{Data: unsafe.Pointer(&codes[0]), Row: w.k, Col: 1}
			q.writeAll(s, cpu.Matrix{Span: span, Type: tensor.Uint8, Rows: s.height, Cols: w.k}, nil)
		}
	})
}

// writeAll packs a slab's codes, which are given in the weight's order of columns.
func (h *packer) writeAll(s slab, codes cpu.Matrix, order []int64) {
	for start := int64(0); start < s.k; start += stepColumns {
		clear(h.codes[:])
		panel := panelMatrix(unsafe.Pointer(&h.codes), tensor.Uint8, s.height, min(stepColumns, s.k-start))
		eachRun(order, start, panel.Cols, func(stored, column, width int64) {
			panel.Part(0, stored, slabRows, width).Set(codes.Part(0, column, slabRows, width))
		})
		h.write(s, start)
	}
}

// quantizer is one goroutine's memory.
type quantizer[T vec.Float] struct {
	cpu.Converter[T]
	packer
	scope    *cpu.Scope
	overflow T

	scale T
	bits  uint64 // of the scale, in the weight's type
}

// round chooses the scale, zero point and codes of one row's group.
func (q *quantizer[T]) round(codes []uint8, values []T, r record, row int64) {
	lo, hi, finite := bounds(q.scope, values)
	size, top, zero := r.scales.Size(), T(2*r.middle()-1), T(r.middle())
	stored := r.scaleBytes[row*size:][:size]
	if !finite {
		q.bits = 1<<(8*size-1) - 1 // the NaN that GPUs make
		copy(stored, vec.View[byte](unsafe.Pointer(&q.bits), 8))
		cpu.Clear(q.scope, codes)
		return
	}
	switch {
	case r.floating:
		q.chooseScale(r.scales, max(hi, -lo)/T(vec.E4M3.Largest), hi == lo)
	case r.signed:
		q.chooseScale(r.scales, max(hi, -lo)/(zero-1), hi == lo)
	default:
		q.chooseScale(r.scales, hi/top-lo/top, hi == lo)
		zero = min(rint(-lo/q.scale), top)
	}
	copy(stored, vec.View[byte](unsafe.Pointer(&q.bits), 8))
	r.setZero(row, int32(zero))

	for start, end := range cpu.Steps(q.scope, len(values)) {
		if r.floating {
			q.encodeFP8(codes[start:end], values[start:end])
		} else {
			q.encode(codes[start:end], values[start:end], zero, top)
		}
	}
}

// encodeFP8 takes the next smaller code for one whose value would overflow.
func (q *quantizer[T]) encodeFP8(codes []uint8, values []T) {
	for i, value := range values {
		code := vec.E4M3.Saturate(float32(value / q.scale))
		codes[i] = code - uint8(ops.Bit(T(T(vec.E4M3.Values[code&0x7f])*q.scale) >= q.overflow))
	}
}

// encode avoids the codes whose values would overflow.
func (q *quantizer[T]) encode(codes []uint8, values []T, zero, top T) {
	scale := q.scale
	toCodes(codes, values, scale, int32(zero), int32(top))
	if T(top*scale) < q.overflow {
		return
	}
	for i, code := range codes {
		if value := T((T(code) - zero) * scale); value >= q.overflow {
			codes[i]--
		} else if value <= -q.overflow {
			codes[i]++
		}
	}
}

// bounds returns the least and the greatest of zero and the values.
func bounds[T vec.Float](s *cpu.Scope, values []T) (lo, hi T, finite bool) {
	var nanIfNotFinite T
	for start, end := range cpu.Steps(s, len(values)) {
		lo, hi, nanIfNotFinite = widen(lo, hi, nanIfNotFinite, values[start:end])
	}
	return lo, hi, nanIfNotFinite == 0
}

// widen extends the bounds to the values.
func widen[T vec.Float](lo, hi, nanIfNotFinite T, values []T) (T, T, T) {
	for _, value := range values {
		nanIfNotFinite += 0 * value
		if value < lo {
			lo = value
		}
		if value > hi {
			hi = value
		}
	}
	return lo, hi, nanIfNotFinite
}

func toCodes[T vec.Float](codes []uint8, values []T, scale T, zero, top int32) {
	codes = codes[:len(values)]
	for i, value := range values {
		codes[i] = uint8(min(max(int32(rint(value/scale))+zero, 0), top))
	}
}

// chooseScale takes the least positive value of a type that is not below the step, or 1 for a group of zeros.
func (q *quantizer[T]) chooseScale(t tensor.DType, step T, allZero bool) {
	if allZero {
		step = 1
	}
	compute, scale, bits := vec.TypeOf[T](), unsafe.Pointer(&q.scale), unsafe.Pointer(&q.bits)
	q.scale, q.bits = step, 0
	vec.Convert(t, bits, compute, scale, 1)
	if vec.Convert(compute, scale, t, bits, 1); q.scale < step || q.scale == 0 {
		q.bits++
		vec.Convert(compute, scale, t, bits, 1)
	}
}

// rint rounds a small number to the nearest integer, and a tie to the even one.
func rint[T vec.Float](x T) T {
	big := T(0x1.8p52) // beside which T keeps no fraction
	if unsafe.Sizeof(x) == 4 {
		big = 0x1.8p23
	}
	return T(x+big) - big
}
