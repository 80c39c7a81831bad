package vec

import (
	"math/cmplx"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"
)

func randomPoints(n int) []complex128 {
	rng, z := rand.New(rand.NewPCG(1, uint64(n))), make([]complex128, n)
	for i := range z {
		z[i] = complex(rng.NormFloat64(), rng.NormFloat64())
	}
	return z
}

func nearby(a, b complex128) bool { return cmplx.Abs(a-b) < 1e-13 }

func TestTwoPassesAreATransform(t *testing.T) {
	const width = 4
	EachImplementation(t, func(t *testing.T) {
		for _, radices := range [][2]int{{2, 3}, {3, 4}, {4, 5}, {5, 7}, {7, 2}, {LargestRadix, 2}} {
			n := radices[0] * radices[1]
			x, half, got, want := randomPoints(n*width), make([]complex128, n*width), make([]complex128, n*width), make([]complex128, n*width)
			for i := range n * n * width {
				j, k, line := i/width/n, i/width%n, i%width
				want[k*width+line] += x[j*width+line] * RootOfUnity(j*k%n, n)
			}
			first, second := NewPass(n, radices[0]), NewPass(radices[1], radices[1])
			first.Run(half, x)
			if second.Run(got, half); !slices.EqualFunc(got, want, nearby) {
				t.Errorf("radices %v give %v, not %v", radices, got, want)
			}
		}
	})
}

func TestComplexProductsAndMirroredRows(t *testing.T) {
	EachImplementation(t, func(t *testing.T) {
		for _, width := range []int{1, 4} {
			x, factors := randomPoints(5*width), randomPoints(5*width+1)
			products, mixed := make([]complex128, len(x)), slices.Clone(x)
			MulComplex(products, x, factors, true)
			MixMirrored(mixed, factors[:2], width, 0.5)
			for i, k := 0, 0; k < 2; i, k = i+1, (i+1)/width {
				j := (4-k)*width + i%width
				a, b := x[i]/2, cmplx.Conj(x[j])/2
				if !nearby(products[j], cmplx.Conj(x[j])*factors[j]) || !nearby(mixed[i], a+b+factors[k]*(a-b)) ||
					!nearby(mixed[j], cmplx.Conj(a+b-factors[k]*(a-b))) {
					t.Errorf("at width %d, %v gives %v and %v", width, x, products, mixed)
				}
			}
		}
	})
}

func TestSignalsGoToABlockAndBack(t *testing.T) {
	const points, lines, pitch = 70, 3, 4
	EachImplementation(t, func(t *testing.T) {
		var from, to [lines][points]complex64
		for i, z := range randomPoints(lines * points) {
			from[i/points][i%points] = complex64(z)
		}
		block := make([]complex128, points*pitch)
		Gather[float32](block, pitch, &Signals{Data: unsafe.Pointer(&from), Point: 8, Line: 8 * points, Part: 4}, points, lines, 2, -2)
		Scatter[float32](block, pitch, &Signals{Data: unsafe.Pointer(&to), Point: 8, Line: 8 * points, Part: 4}, points, lines, 0.5, -0.5)
		if to != from || block[69*pitch+1] != 2*cmplx.Conj(complex128(from[1][69])) {
			t.Errorf("%v becomes %v and %v", from, block, to)
		}
	})
}

func TestTapsAreAdded(t *testing.T) {
	EachImplementation(t, func(t *testing.T) {
		src, factors, starts := make([]float32, 300), make([]float32, chainTerms+3), make([]int64, chainTerms+3)
		got, want := make([]float32, 128), make([]float32, 128)
		for i := range src {
			src[i] = float32(i * i % 17)
		}
		for tap := range starts {
			starts[tap], factors[tap] = int64(tap*7%173), float32(tap%5-2)
			for i := range want {
				want[i] += factors[tap] * src[int(starts[tap])+i]
			}
		}
		if AddTaps(got, src, starts, slices.Max(starts), factors); !slices.Equal(got, want) {
			t.Errorf("the sums are %v, not %v", got, want)
		}
	})
}
