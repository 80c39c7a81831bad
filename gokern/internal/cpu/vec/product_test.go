package vec_test

import (
	"math"
	"slices"
	"testing"
	"unsafe"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/cpu/vec"
)

// smallIntegers returns values whose sums of products are exact in any order.
func smallIntegers[T vec.Float](n int) []T {
	rng, values := cputest.Rand(), make([]T, n)
	for i := range values {
		values[i] = T(rng.IntN(19+n%5) - 9)
	}
	return values
}

func checkProduct[T vec.Float](t *testing.T) {
	width := vec.TileBytes / int(vec.TypeOf[T]().Size())
	for _, depth := range []int{1, 2, 7, 256} {
		cPitch, bPitch := width+3, width+1
		a, b, c := smallIntegers[T](vec.TileRows*depth), smallIntegers[T](depth*bPitch), smallIntegers[T](7*cPitch)
		want := slices.Clone(c)
		for i, x := range a {
			for col := range width {
				want[i/depth*cPitch+col] += x * b[i%depth*bPitch+col]
			}
		}
		if vec.Product(c, cPitch, a, b, bPitch, depth); !slices.Equal(c, want) {
			t.Fatalf("at depth %d got %v, want %v", depth, c, want)
		}
	}
}

func checkVectorProducts[T vec.Float](t *testing.T) {
	for _, n := range lengths {
		dst, values, factors := smallIntegers[T](n+1), smallIntegers[T](n+4), [...]T{2, -3, 5, 7}
		runs, want, dot := [...][]T{values, values[1:], values[2:], values[3:]}, slices.Clone(dst), T(0)
		for i := range n {
			for r, run := range runs {
				want[i] += factors[r] * run[i]
			}
			dot += values[i] * values[i+1]
		}
		if vec.AddScaled(dst[:n], runs, factors); !slices.Equal(dst, want) {
			t.Fatalf("scaled runs of %d give %v, want %v", n, dst, want)
		}
		if got := vec.Dot(values[:n], values[1:]); got != dot {
			t.Fatalf("a dot product of %d is %g, want %g", n, got, dot)
		}
	}
}

func checkDots[T vec.Float](t *testing.T) {
	for i, n := range lengths {
		rows, pitch := 1+i%9, n+1
		a, b, dst := smallIntegers[T](n + 2)[2:], smallIntegers[T](rows*pitch), smallIntegers[T](rows+1)
		want := slices.Clone(dst)
		for row := range rows {
			want[row], b[row*pitch+n] = want[row]+vec.Dot(a, b[row*pitch:]), T(math.NaN())
		}
		if vec.AddDots(dst[:rows], a, unsafe.Pointer(&b[0]), pitch*int(unsafe.Sizeof(b[0]))); !slices.Equal(dst, want) {
			t.Fatalf("%d dot products of %d give %v, want %v", rows, n, dst, want)
		}
	}
}

func TestProducts(t *testing.T) {
	vec.EachImplementation(t, func(t *testing.T) {
		checkProduct[float32](t)
		checkProduct[float64](t)
		checkVectorProducts[float32](t)
		checkVectorProducts[float64](t)
		checkDots[float32](t)
		checkDots[float64](t)
	})
}
