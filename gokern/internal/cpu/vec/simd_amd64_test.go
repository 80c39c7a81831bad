//go:build !purego

package vec

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func compareWidths[T Float](t *testing.T) {
	const depth, pitch = 37, 32
	random := make([]T, depth*pitch)
	for i := range random {
		random[i] = T(rand.NormFloat64())
	}
	native := simd
	defer func() { simd = native }()
	wide, narrow := slices.Clone(random), slices.Clone(random)
	Product(wide, pitch, random[1:], random, pitch, depth)
	simd = avx2
	if Product(narrow, pitch, random[1:], random, pitch, depth); !slices.Equal(wide, narrow) {
		t.Fatalf("AVX2 gives %v, and AVX-512 %v", narrow, wide)
	}
}

func TestProductHasTheSameBitsAtEitherWidth(t *testing.T) {
	if simd.mix == nil {
		t.Skip("needs AVX2")
	}
	compareWidths[float32](t)
	compareWidths[float64](t)
}
