package quantized

import (
	"math"
	"slices"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// runColumns is how many columns go through each pass of decoding together, in the first-level cache.
const runColumns = 32

const runSize = runColumns * slabRows

// The values of MXFP4's codes and scales. The first is as long as a byte's range, to need no bounds checks.
var (
	e2m1 = [256]float32{0, .5, 1, 1.5, 2, 3, 4, 6, float32(math.Copysign(0, -1)), -.5, -1, -1.5, -2, -3, -4, -6}
	e8m0 = func() (values [256]float32) {
		for exponent := range values {
			values[exponent] = float32(math.Ldexp(1, exponent-127))
		}
		values[255] = float32(math.NaN())
		return values
	}()
)

// decoder turns steps of slabs into panels of values. It serves one goroutine.
type decoder interface {
	// decode writes the step that starts at a column, without the columns of padding.
	decode(panel unsafe.Pointer, s slab, start int64)
}

// newDecoder returns a decoder whose values are rounded to the weight's type, and then to each of the given ones.
func (f format) newDecoder(then ...tensor.DType) decoder {
	types := slices.Compact(append([]tensor.DType{f.product(), f.dtype}, then...))
	if types[0] == tensor.Float64 {
		return &decoderIn[float64]{types: types}
	}
	return &decoderIn[float32]{types: types}
}

// decoderIn multiplies in T.
type decoderIn[T vec.Float] struct {
	packer
	types []tensor.DType // that a value passes through, from T on

	cached         *byte // the record whose numbers follow
	zeros          [slabRows]int32
	points, scales [slabRows]T

	values        cpu.Buffer[T]
	intermediates [2]cpu.Buffer[float64]
}

func (d *decoderIn[T]) decode(panel unsafe.Pointer, s slab, start int64) {
	lines := d.read(s, start)
	size, end := d.types[len(d.types)-1].Size(), min(start+stepColumns, s.k)
	for column := start; column < end; {
		group := column / s.group
		stop := min((group+1)*s.group, end)
		d.loadRecord(&s, group)
		for column < stop {
			width := min(runColumns, stop-column)
			first := (column - start) * slabRows
			d.run(unsafe.Add(panel, first*size), lines[column-start:][:width], s.format)
			column += width
		}
	}
}

func (d *decoderIn[T]) loadRecord(s *slab, group int64) {
	if d.cached == &s.records[group*s.recordSize] {
		return
	}
	r := s.record(group)
	if d.cached == nil || r.zeros != noZeros {
		r.readZeros(&d.zeros)
		vec.Convert(d.types[0], unsafe.Pointer(&d.points), tensor.Int32, unsafe.Pointer(&d.zeros), slabRows)
	}
	if d.cached = &r.scaleBytes[0]; r.isMXFP4() {
		for row, exponent := range r.scaleBytes {
			d.scales[row] = T(e8m0[exponent])
		}
	} else {
		vec.Convert(d.types[0], unsafe.Pointer(&d.scales), r.scales, unsafe.Pointer(d.cached), slabRows)
	}
}

func (d *decoderIn[T]) run(to unsafe.Pointer, lines []int64, f *format) {
	n, last := len(lines)*slabRows, len(d.types)-1
	values := vec.View[T](to, n)
	if last > 0 {
		values = d.values.Take(runSize)[:n]
	}
	from := unsafe.Pointer(&values[0])
	switch {
	case f.floating:
		table := &e2m1
		if f.isFP8() {
			table = &vec.E4M3.Values
		}
		for i, start := range lines {
			column := (*[slabRows]T)(values[i*slabRows:])
			for row, code := range (*[slabRows]uint8)(d.lines[start:]) {
				column[row] = T(table[code]) * d.scales[row]
			}
		}
	case f.zeros == wideZeros: // T may not hold the zero point
		for i, start := range lines {
			for row, code := range d.lines[start:][:slabRows] {
				values[i*slabRows+row] = T(int64(code)-int64(d.zeros[row])) * d.scales[row]
			}
		}
	default:
		vec.Dequantize(values, d.lines[:], lines, &d.points, &d.scales)
	}
	for i := 1; i <= last; i++ {
		next := to
		if i < last {
			next = unsafe.Pointer(&d.intermediates[i%2].Take(runSize)[0])
		}
		vec.Convert(d.types[i], next, d.types[i-1], from, n)
		from = next
	}
}

// panelMatrix returns the first rows and columns of a panel.
func panelMatrix(panel unsafe.Pointer, t tensor.DType, height, width int64) cpu.Matrix {
	return cpu.Matrix{Span: cpu.Span{Data: panel, Row: t.Size(), Col: slabRows * t.Size()}, Type: t, Rows: height, Cols: width}
}

func (w weight) dequantize(m ops.Memory, out ops.View) error {
	order := w.columnsOf(m)
	return w.eachSlab(m, func() func(slab) {
		d, panel := w.newDecoder(), unsafe.Pointer(new([panelSize]float64))
		return func(s slab) {
			to := s.part(m, out)
			for start := int64(0); start < w.k; start += stepColumns {
				d.decode(panel, s, start)
				scatter(to, panelMatrix(panel, w.dtype, s.height, min(stepColumns, w.k-start)), order, start)
			}
		}
	})
}

// scatter copies the panel that starts at a stored column to its places in a slab's rows.
func scatter(to, panel cpu.Matrix, order []int64, start int64) {
	eachRun(order, start, panel.Cols, func(stored, column, width int64) {
		to.Part(0, column, slabRows, width).Set(panel.Part(0, stored, slabRows, width))
	})
}

// eachRun visits some stored columns, in runs that are neighbours in the weight too. stored counts from start.
func eachRun(order []int64, start, count int64, visit func(stored, column, width int64)) {
	if order == nil {
		visit(0, start, count)
		return
	}
	for stored, column := range order[start:][:count] {
		visit(int64(stored), column, 1)
	}
}
