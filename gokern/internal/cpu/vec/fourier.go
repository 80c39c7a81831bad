package vec

import (
	"math"
	"math/cmplx"
	"unsafe"
)

// The primitives of this file state only their accuracy: assembly fuses products and sums. But a signal's bits never depend on
// its place in a block.

// LargestRadix is that of a [Pass].
const LargestRadix = 61

// RootOfUnity returns exp(-2πi k/n), for k from 0 to n. It goes by way of the first octant, so its angle is rounded little
// and the roots on the axes are exact.
func RootOfUnity(k, n int) complex128 {
	quadrant := (8*k + n) / (2 * n)
	sin, cos := math.Sincos(math.Pi / 2 * (float64(4*k-quadrant*n) / float64(n)))
	return [4]complex128{complex(cos, -sin), complex(-sin, -cos), complex(-cos, sin), complex(sin, cos)}[quadrant%4]
}

// Pass is a step of Stockham's autosort FFT, which turns transforms of some length into radix times as many shorter ones.
type Pass struct {
	radix, groups int
	twiddles      []complex128 // by group, for each output but the first
	roots         []complex128 // for an odd radix: by output and by input, over the first half of each
}

// NewPass returns the pass for a length. Its radix divides that, and is 2, 4, or odd and at most [LargestRadix].
func NewPass(length, radix int) Pass {
	p := Pass{radix: radix, groups: length / radix, twiddles: make([]complex128, 0, length-length/radix)}
	for group := range p.groups {
		for k := 1; k < radix; k++ {
			p.twiddles = append(p.twiddles, RootOfUnity(group*k, length))
		}
	}
	for i, half := 0, radix/2; radix%2 == 1 && i < half*half; i++ {
		p.roots = append(p.roots, RootOfUnity((i/half+1)*(i%half+1)%radix, radix))
	}
	return p
}

// Run takes an even number of interleaved signals of the pass's length from src to dst, which does not overlap it.
func (p *Pass) Run(dst, src []complex128) {
	width := len(src) / (p.radix * p.groups)
	routine := simd.butterflies[0]
	if p.radix < len(simd.butterflies) {
		routine = simd.butterflies[p.radix]
	}
	if routine != nil {
		routine(address(dst[:len(src)]), address(src), address(p.twiddles), p.groups, 16*width, address(p.roots), p.radix)
		return
	}
	var x, y [LargestRadix]complex128
	for group := range p.groups {
		for i := range width {
			for j := range p.radix {
				x[j] = src[(j*p.groups+group)*width+i]
			}
			p.butterfly(&y, &x)
			for k, value := range y[:p.radix] {
				if k > 0 && group > 0 {
					value *= p.twiddles[group*(p.radix-1)+k-1]
				}
				dst[(group*p.radix+k)*width+i] = value
			}
		}
	}
}

// butterfly transforms one group, and overwrites x.
func (p *Pass) butterfly(y, x *[LargestRadix]complex128) {
	timesI := func(z complex128) complex128 { return complex(-imag(z), real(z)) }
	switch half := p.radix / 2; p.radix {
	case 2:
		y[0], y[1] = x[0]+x[1], x[0]-x[1]
	case 4:
		a, b, c, d := x[0]+x[2], x[0]-x[2], x[1]+x[3], timesI(x[1]-x[3])
		y[0], y[1], y[2], y[3] = a+c, b-d, a-c, b+d
	default:
		y[0] = x[0]
		for j := 1; j <= half; j++ {
			x[j], x[p.radix-j] = x[j]+x[p.radix-j], x[j]-x[p.radix-j]
			y[0] += x[j]
		}
		for k := 1; k <= half; k++ {
			even, odd := x[0], 0i
			for j, root := range p.roots[(k-1)*half:][:half] {
				even, odd = even+scaled(x[j+1], real(root), real(root)), odd+scaled(x[p.radix-1-j], imag(root), imag(root))
			}
			y[k], y[p.radix-k] = even+timesI(odd), even-timesI(odd)
		}
	}
}

func scaled(z complex128, re, im float64) complex128 { return complex(real(z)*re, imag(z)*im) }

// MulComplex sets dst to a times b, or to a's conjugate times b.
func MulComplex(dst, a, b []complex128, conjugate bool) {
	i, sign := 0, 1.0
	if conjugate {
		sign = -1
	}
	if simd.mulComplex != nil {
		i = simd.mulComplex(address(dst), address(a[:len(dst)]), address(b[:len(dst)]), len(dst), sign)
	}
	for ; i < len(dst); i++ {
		z := a[i]
		if conjugate {
			z = cmplx.Conj(z)
		}
		dst[i] = z * b[i]
	}
}

// MixMirrored is the step between a real signal's spectrum and that of its pairs of samples. For each of factors, it takes a
// from the next row of z and b from the next row from its end, conjugated, and both times scale. It replaces a with
// a + b + factor (a - b), and b with the conjugate of a + b - factor (a - b). Rows have an even width or a width of 1, and the
// factors take at most half of them, rounded up.
func MixMirrored(z, factors []complex128, width int, scale float64) {
	k := 0
	if simd.mixMirrored != nil && len(factors) > 0 {
		k = simd.mixMirrored(address(z[:len(factors)*width]), address(z[len(z)-width:]), address(factors), len(factors), 16*width, scale)
	}
	for ; k < len(factors); k++ {
		for i, j := k*width, len(z)-(k+1)*width; i < (k+1)*width; i, j = i+1, j+1 {
			a, b := scaled(z[i], scale, scale), scaled(z[j], scale, -scale)
			even, odd := a+b, (a-b)*factors[k]
			z[i], z[j] = even+odd, cmplx.Conj(even-odd)
		}
	}
}

// Signals are complex numbers in memory. Distances are in bytes.
type Signals struct {
	Data        unsafe.Pointer
	Point, Line int64 // from a number to the next of its signal, and to that of the next signal
	Part        int64 // from a real part to the imaginary one; zero if there are only real parts

	loops [2]loop // for the assembly, outer first. On the stack, they would escape to the heap at each call.
}

// loop is so many steps through a block and through signals, in bytes.
type loop struct{ count, block, signals int64 }

func (s *Signals) at(point, line int) unsafe.Pointer {
	return unsafe.Add(s.Data, int64(point)*s.Point+int64(line)*s.Line)
}

// halves returns one signal as two, of its even and its odd points.
func (s *Signals) halves() Signals {
	return Signals{Data: s.Data, Point: 2 * s.Point, Line: s.Point, Part: s.Part}
}

// run is how many points of a signal Go moves at a time, so that their cache lines last for all the signals.
const run = 64

// inPairs lets assembly move the leading signals, two at a time, and returns how many it took.
func inPairs[T Float](routines *[typeCount]signalsRoutine, block []complex128, pitch int, s *Signals, points, lines int, re, im float64) int {
	routine := routines[TypeOf[T]()]
	if routine == nil || s.Part != int64(unsafe.Sizeof(T(0))) || lines < 2 || points == 0 {
		return 0
	}
	s.loops = [2]loop{{int64(points), 16 * int64(pitch), s.Point}, {int64(lines / 2), 32, 2 * s.Line}}
	if lines == 2 || max(s.Point, -s.Point) < max(s.Line, -s.Line) { // the inner loop takes the shorter steps through the signals
		s.loops[0], s.loops[1] = s.loops[1], s.loops[0]
	}
	routine(address(block[:(points-1)*pitch+lines]), s.Data, s.Line, &s.loops, re, im)
	return lines &^ 1
}

// Gather interleaves signals whose parts have type T in a block, with a row of pitch numbers for each point. It multiplies
// their parts by re and im, and may change from.
func Gather[T Float](block []complex128, pitch int, from *Signals, points, lines int, re, im float64) {
	if pitch == 1 && points > 3 && points%2 == 0 {
		*from, pitch, points, lines = from.halves(), 2, points/2, 2
	}
	done := inPairs[T](&simd.gather, block, pitch, from, points, lines, re, im)
	for first := 0; first < points && done < lines; first += run {
		for line := done; line < lines; line++ {
			gatherRun[T](block[first*pitch+line:], pitch, from.at(first, line), from.Point, from.Part, min(run, points-first), re, im)
		}
	}
}

func gatherRun[T Float](to []complex128, pitch int, from unsafe.Pointer, step, part int64, n int, re, im float64) {
	for i, offset := 0, int64(0); i < n*pitch; i, offset = i+pitch, offset+step {
		var imaginary float64
		if part != 0 {
			imaginary = float64(*(*T)(unsafe.Add(from, offset+part))) * im
		}
		to[i] = complex(float64(*(*T)(unsafe.Add(from, offset)))*re, imaginary)
	}
}

// Scatter is the reverse of [Gather].
func Scatter[T Float](block []complex128, pitch int, to *Signals, points, lines int, re, im float64) {
	if pitch == 1 && points > 3 && points%2 == 0 {
		*to, pitch, points, lines = to.halves(), 2, points/2, 2
	}
	done := inPairs[T](&simd.scatter, block, pitch, to, points, lines, re, im)
	for first := 0; first < points && done < lines; first += run {
		for line := done; line < lines; line++ {
			scatterRun[T](block[first*pitch+line:], pitch, to.at(first, line), to.Point, to.Part, min(run, points-first), re, im)
		}
	}
}

func scatterRun[T Float](from []complex128, pitch int, to unsafe.Pointer, step, part int64, n int, re, im float64) {
	for i, offset := 0, int64(0); i < n*pitch; i, offset = i+pitch, offset+step {
		*(*T)(unsafe.Add(to, offset)) = T(real(from[i]) * re)
		if part != 0 {
			*(*T)(unsafe.Add(to, offset+part)) = T(imag(from[i]) * im)
		}
	}
}
