package fft

import (
	"math/cmplx"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
)

// A real signal of even length is transformed as a complex one of half the length, whose parts are its even and odd samples.
// This file goes between that one's spectrum and the first half of the real one's, in blocks of interleaved signals.

// untangling holds -i exp(-2πi k/n) for the first quarter of k.
type untangling []complex128

func newUntangling(s *cpu.Scope, n int) untangling {
	factors, root := points(s, n/4+1, 1), rootsOfUnity(n)
	for lo, hi := range cpu.Steps(s, len(factors)) {
		for k := lo; k < hi; k++ {
			w := root(k)
			factors[k] = complex(imag(w), -real(w))
		}
	}
	return factors
}

// forward returns the real signals' spectra, which take the place of z and one more row.
func (u untangling) forward(s *cpu.Scope, z []complex128, width int) []complex128 {
	z = z[:len(z)+width]
	for i, first := range z[:width] {
		z[i], z[len(z)-width+i] = complex(real(first)+imag(first), 0), complex(real(first)-imag(first), 0)
	}
	u.mix(s, z, width, 0.5)
	return z
}

// inverse is the reverse, without scaling, of spectra that are conjugated, as its result is. It ignores the imaginary parts
// that no such spectrum has.
func (u untangling) inverse(s *cpu.Scope, z []complex128, width int) []complex128 {
	for i, last := range z[len(z)-width:] {
		z[i] = complex(real(z[i])+real(last), real(last)-real(z[i]))
	}
	u.mix(s, z, width, 1)
	return z[:len(z)-width]
}

// mix combines each row but the first and the last with its mirror image.
func (u untangling) mix(s *cpu.Scope, z []complex128, width int, scale float64) {
	for lo, hi := range cpu.Steps(s, len(u)) {
		if lo = max(lo, 1); lo < hi {
			vec.MixMirrored(z[lo*width:len(z)-lo*width], u[lo:hi], width, scale)
		}
	}
}

// mirror completes the spectra of real signals of odd length from their first halves.
func mirror(s *cpu.Scope, z []complex128, width int) {
	dropImaginary(z[:width])
	for lo, hi := range cpu.Steps(s, len(z)/width/2+1) {
		for k := max(lo, 1); k < hi; k++ {
			for i, value := range z[k*width:][:width] {
				z[len(z)-k*width+i] = cmplx.Conj(value)
			}
		}
	}
}

func dropImaginary(z []complex128) {
	for i, value := range z {
		z[i] = complex(real(value), 0)
	}
}
