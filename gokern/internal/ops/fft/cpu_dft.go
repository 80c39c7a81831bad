package fft

import (
	"math/bits"
	"math/cmplx"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
)

// dft returns the forward transforms of a block of interleaved signals: their first points, then their second, and so on.
// It overwrites the block, and the result is that or a buffer of its own. So it serves one goroutine.
type dft func(s *cpu.Scope, z []complex128) []complex128

// newDFT returns a transform that takes O(n log n) time at any length, for blocks of that width, which is 1 or even. Its
// large buffers are the scope's.
func newDFT(s *cpu.Scope, n, width int) dft {
	switch {
	case !isSmooth(n):
		return bluestein(s, n, width)
	case width == 1:
		return fourStep(s, n)
	}
	return stockham(n, width)
}

// isSmooth reports whether each prime factor of n can be a pass's radix.
func isSmooth(n int) bool {
	for p := 2; p <= vec.LargestRadix; p++ {
		for n%p == 0 {
			n /= p
		}
	}
	return n == 1
}

// points returns a buffer that starts on a cache line, with room for one more row of a block.
func points(s *cpu.Scope, n, width int) []complex128 {
	buffer := cpu.Make[complex128](s, int64((n+1)*width+3))
	return buffer[-uintptr(unsafe.Pointer(&buffer[0]))%64/16:][:n*width]
}

// stockham is a pass for each factor of a smooth length, back and forth between two buffers.
func stockham(n, width int) dft {
	var passes []vec.Pass
	for length, radix := n, 2; length > 1; {
		switch {
		case length%4 == 0:
			passes, length = append(passes, vec.NewPass(length, 4)), length/4
		case length%radix == 0:
			passes, length = append(passes, vec.NewPass(length, radix)), length/radix
		default:
			radix++
		}
	}
	work := points(nil, n, width)
	return func(s *cpu.Scope, z []complex128) []complex128 {
		s.Check()
		other := work
		for i := range passes {
			passes[i].Run(other, z)
			z, other = other, z
		}
		return z
	}
}

// rootsOfUnity returns [vec.RootOfUnity] for one n. If that is large, a root is the product of two from tables of about √n.
func rootsOfUnity(n int) func(k int) complex128 {
	if n <= 1<<19 {
		return func(k int) complex128 { return vec.RootOfUnity(k, n) }
	}
	var coarse, fine []complex128
	shift := bits.Len(uint(n)) / 2
	for k := range 1 << shift {
		fine = append(fine, vec.RootOfUnity(k, n))
	}
	for k := 0; k <= n; k += len(fine) {
		coarse = append(coarse, vec.RootOfUnity(k, n))
	}
	return func(k int) complex128 { return coarse[k>>shift] * fine[k&(len(fine)-1)] }
}

// chirpLength returns that of Bluestein's convolution: the least that holds it, of a few that are quick.
func chirpLength(n int) (least int) {
	for _, size := range []int{1, 3, 5, 9, 15} {
		for size < 2*n-1 {
			size *= 2
		}
		if least == 0 || size < least {
			least = size
		}
	}
	return least
}

func multiply(s *cpu.Scope, dst, a, b []complex128, conjugate bool) {
	for lo, hi := range cpu.Steps(s, len(dst)) {
		vec.MulComplex(dst[lo:hi], a[lo:], b[lo:], conjugate)
	}
}

// bluestein writes the transform as a convolution with a chirp, since jk = (j² + k² - (k-j)²)/2, and takes that
// by transforms of a convenient length.
func bluestein(s *cpu.Scope, n, width int) dft {
	size := chirpLength(n)
	padded, square := newDFT(s, size, width), 0
	chirp, filter, work := points(s, n, width), points(s, size, width), points(s, size, width)
	for lo, hi := range cpu.Steps(s, n) {
		for k := lo; k < hi; k, square = k+1, (square+2*k+1)%(2*n) {
			root := vec.RootOfUnity(square, 2*n)
			tap := complex(real(root)/float64(size), -imag(root)/float64(size))
			for i := range width {
				chirp[k*width+i], work[k*width+i], work[(size-k)%size*width+i] = root, tap, tap
			}
		}
	}
	spectrum := padded(s, work)
	for lo, hi := range cpu.Steps(s, len(filter)) {
		for i := lo; i < hi; i++ {
			filter[i] = cmplx.Conj(spectrum[i])
		}
	}
	return func(s *cpu.Scope, z []complex128) []complex128 {
		multiply(s, work[:len(z)], z, chirp, false)
		cpu.Clear(s, work[len(z):])
		// Conjugated on either side, a forward transform is an inverse one.
		multiply(s, work, padded(s, work), filter, true)
		multiply(s, z, padded(s, work), chirp, true)
		return z
	}
}

// columnsAtOnce is the width of the four-step algorithm's blocks, which is whole cache lines.
const columnsAtOnce = 8

// signalsIn returns a buffer as signals, with so many numbers between their points and between each other.
func signalsIn(z []complex128, point, line int) vec.Signals {
	return vec.Signals{Data: unsafe.Pointer(&z[0]), Point: 16 * int64(point), Line: 16 * int64(line), Part: 8}
}

// fourStep is Bailey's algorithm for one signal of a smooth length. Seen as a matrix, that is transformed down its columns,
// multiplied by twiddles and transposed, and transformed down its columns again.
func fourStep(s *cpu.Scope, n int) dft {
	const width = columnsAtOnce
	rows := 1
	for p := vec.LargestRadix; p >= 2; p-- {
		for n/rows%p == 0 && rows*p <= n/(rows*p) {
			rows *= p
		}
	}
	cols, root := n/rows, rootsOfUnity(n)
	first, second, block := stockham(rows, width), stockham(cols, width), points(nil, rows, width)
	// Both of these lie in blocks of columns, of the matrix and of its transpose.
	twiddles, work := points(s, (cols+width-1)/width*rows, width), points(s, (rows+width-1)/width*cols, width)
	for col := range cols {
		s.Check()
		for row := range rows {
			twiddles[(col/width*rows+row)*width+col%width] = root(row * col)
		}
	}
	var part vec.Signals
	return func(s *cpu.Scope, z []complex128) []complex128 {
		for col := 0; col < cols; col += width {
			part = signalsIn(z[col:], cols, 1)
			vec.Gather[float64](block, width, &part, rows, min(width, cols-col), 1, 1)
			vec.MulComplex(block, first(s, block), twiddles[col*rows:], false)
			for row := 0; row < rows; row += width {
				part = signalsIn(block[row*width:], 1, width)
				vec.Gather[float64](work[row*cols+col*width:], width, &part, min(width, cols-col), min(width, rows-row), 1, 1)
			}
		}
		for row := 0; row < rows; row += width {
			part = signalsIn(z[row:], rows, 1)
			vec.Scatter[float64](second(s, work[row*cols:][:cols*width]), width, &part, cols, min(width, rows-row), 1, 1)
		}
		return z
	}
}
