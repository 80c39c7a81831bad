package gray

import (
	"fmt"
	"slices"
	"testing"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/tensor"
)

// The custom weights reach both limits of uint8, and the last is one that makes ties.
var cpuTestWeights = [...][3]float64{
	percent: {0.21, 0.72, 0.07},
	bt601:   {0.299, 0.587, 0.114},
	custom:  {1.1, -0.7, 0.5},
}

func exactGray(f formula, pixel [3]cputest.Value) cputest.Value {
	dtype, compute := pixel[0].Type, pixel[0].Type.Compute()
	step := cputest.FMA
	if dtype == tensor.Uint8 {
		switch r, g, b := pixel[0].Int(), pixel[1].Int(), pixel[2].Int(); f {
		case percent:
			return cputest.Integer(dtype, (21*r+72*g+7*b)/100)
		case bt601:
			return cputest.Integer(dtype, (19595*r+38470*g+7471*b+0x8000)>>16)
		}
		compute = tensor.Float64
		step = func(w, x, sum cputest.Value) cputest.Value { return cputest.Add(cputest.Mul(w, x), sum) }
	}
	weight := func(c int) cputest.Value { return cputest.Float(cpuTestWeights[f][c]).To(compute) }
	sum := cputest.Mul(weight(0), pixel[0].To(compute))
	for c := 1; c < 3; c++ {
		sum = step(weight(c), pixel[c].To(compute), sum)
	}
	return sum.To(dtype)
}

func checkGrayCPU(t *testing.T, out, image cputest.Array, f formula) {
	t.Helper()
	out.Check(t, grayCPU(out.Array, image.Array, f, cpuTestWeights[f]), func(index []int64) cputest.Value {
		var pixel [3]cputest.Value
		for c := range pixel {
			pixel[c] = image.Get(append(slices.Clip(index), int64(c)))
		}
		return exactGray(f, pixel)
	}, image.Array)
}

func TestCPUAgainstExactArithmetic(t *testing.T) {
	rng := cputest.Rand()
	for _, shape := range cputest.Shapes {
		for _, f := range []formula{percent, bt601, custom} {
			for _, dtype := range []tensor.DType{tensor.Uint8, tensor.Float16 + tensor.DType(rng.IntN(4))} {
				image := cputest.Random(rng, dtype, append(slices.Clip(shape), 3+rng.Int64N(2)))
				checkGrayCPU(t, cputest.New(cputest.RandomLayout(rng, dtype, shape)), image, f)
			}
		}
	}
}

func TestCPUPercentDividesExactly(t *testing.T) {
	for sum := range uint32(100*255 + 1) {
		if got := sum * hundredth >> cpuMixes[percent].Shift; got != sum/100 {
			t.Fatalf("%d / 100 gives %d", sum, got)
		}
	}
}

func TestCPUEveryShadeOfGray(t *testing.T) {
	for _, channels := range []int64{3, 4} {
		image := cputest.Dense(tensor.Uint8, 256, channels)
		for index := range cputest.Indices(image.Shape) {
			image.Set(index, cputest.Integer(tensor.Uint8, index[0]))
		}
		for _, f := range []formula{percent, bt601, custom} {
			checkGrayCPU(t, cputest.Dense(tensor.Uint8, 256), image, f)
		}
	}
}

func BenchmarkCPU(b *testing.B) {
	for _, dtype := range []tensor.DType{tensor.Uint8, tensor.Float32} {
		image, out := cputest.Dense(dtype, 4096, 4096, 3), cputest.Dense(dtype, 4096, 4096)
		for name, f := range map[string]formula{"percent": percent, "custom": custom} {
			run := func() error { return grayCPU(out.Array, image.Array, f, cpuTestWeights[f]) }
			cputest.Benchmark(b, fmt.Sprint(dtype, "-", name), run, image, out)
		}
	}
}
