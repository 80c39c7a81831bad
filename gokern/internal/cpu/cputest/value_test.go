package cputest

import (
	"math"
	"testing"

	"gokern/gokern/internal/tensor"
)

func TestReferenceAgreesWithHardware(t *testing.T) {
	rng := Rand()
	for range 5000 {
		a, b, c := RandomValue(rng, tensor.Float64), RandomValue(rng, tensor.Float64), RandomValue(rng, tensor.Float64)
		x, y, z := math.Float64frombits(a.Bits), math.Float64frombits(b.Bits), math.Float64frombits(c.Bits)
		single := Value{tensor.Float32, uint64(math.Float32bits(float32(x)))}
		if !Add(a, b).Same(Float(x+y)) || !Mul(a, b).Same(Float(x*y)) ||
			!FMA(a, b, c).Same(Float(math.FMA(x, y, z))) || !a.To(tensor.Float32).Same(single) {
			t.Fatalf("the reference is wrong for %x, %x, %x", x, y, z)
		}
	}
}
