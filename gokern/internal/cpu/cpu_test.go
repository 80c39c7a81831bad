package cpu_test

import (
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

func useFourThreads(t *testing.T) {
	before := runtime.GOMAXPROCS(4)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

func TestConvert(t *testing.T) {
	rng := cputest.Rand()
	for _, shape := range cputest.Shapes {
		for _, from := range tensor.DTypes {
			to := tensor.DTypes[rng.IntN(len(tensor.DTypes))]
			x, out := cputest.RandomOperand(rng, from, shape), cputest.New(cputest.RandomLayout(rng, to, shape))
			out.Check(t, cpu.Convert(out.Array, x.Array), func(i []int64) cputest.Value { return x.Get(i).To(to) }, x.Array)
		}
	}
}

func TestConvertInPlace(t *testing.T) {
	rng := cputest.Rand()
	for _, shape := range cputest.Shapes {
		for from, to := range map[tensor.DType]tensor.DType{tensor.Float32: tensor.Int32, tensor.Float16: tensor.BFloat16} {
			x := cputest.Random(rng, from, shape)
			before, out := x.Clone(), x
			out.Type = to
			out.Check(t, cpu.Convert(out.Array, x.Array), func(i []int64) cputest.Value { return before.Get(i).To(to) })
		}
	}
}

func TestCopyKeepsEveryBit(t *testing.T) {
	rng := cputest.Rand()
	for _, shape := range cputest.Shapes {
		for _, dtype := range tensor.DTypes {
			x, out := cputest.Random(rng, dtype, shape), cputest.New(cputest.RandomLayout(rng, dtype, shape))
			cpu.Copy(out.Array, x.Array)
			// Check alone would accept one NaN for another.
			for index := range cputest.Indices(shape) {
				if out.Get(index) != x.Get(index) {
					t.Fatalf("%v from %v: differs at %v", out.Array, x.Array, index)
				}
			}
			out.Check(t, nil, x.Get, x.Array)
		}
	}
}

func TestMapOnManyThreads(t *testing.T) {
	useFourThreads(t)
	const rows, cols = 521, 1031
	x, out := cputest.New(tensor.Dense(tensor.Int32, tensor.Shape{rows, cols}, []int{1, 0})), cputest.Dense(tensor.Int64, rows, cols)
	for i, all := 0, vec.View[int32](x.Data, rows*cols); i < len(all); i++ {
		all[i] = int32(i)
	}
	column := cputest.Random(cputest.Rand(), tensor.Int64, tensor.Shape{rows, 1})
	err := cpu.Map(out.Array, []cpu.Array{x.Array, column.Array}, func(dst []int64, in cpu.Runs[int64]) { vec.Add(dst, in[0], in[1]) })
	if err != nil {
		t.Fatal(err)
	}
	for row := range int64(rows) {
		addend := column.Get([]int64{row, 0}).Int()
		for col, got := range vec.View[int64](out.Select(0, row).Data, cols) {
			if want := int64(col)*rows + row + addend; got != want {
				t.Fatalf("at (%d, %d) got %d, want %d", row, col, got, want)
			}
		}
	}
}

func TestMapWithoutAKernel(t *testing.T) {
	if err := new(cpu.Kernels).Map(cputest.Dense(tensor.Int32, 1).Array, nil); err == nil {
		t.Fatal("no error")
	}
}

func TestParallelCoversTheRangeOnce(t *testing.T) {
	useFourThreads(t)
	for _, n := range []int64{0, 1, 19, 20, 21, 1000, 4099} {
		for _, grain := range []int64{0, 1, 10} {
			visits := make([]int, n)
			var calls atomic.Int64
			err := cpu.Parallel(n, grain, func(lo, hi int64) {
				calls.Add(1)
				for i := lo; i < hi; i++ {
					visits[i]++
				}
			})
			if err != nil || slices.ContainsFunc(visits, func(v int) bool { return v != 1 }) {
				t.Fatalf("n %d, grain %d: visits %v, error %v", n, grain, visits, err)
			}
			if split := calls.Load() > 1; split != (n >= 2*max(grain, 1)) {
				t.Errorf("n %d, grain %d: %d calls", n, grain, calls.Load())
			}
		}
	}
}

func TestParallelReportsPanics(t *testing.T) {
	useFourThreads(t)
	for _, n := range []int64{1, 1000} {
		err := cpu.Parallel(n, 1, func(_, _ int64) { panic("broken body") })
		if err == nil || !strings.Contains(err.Error(), "broken body") {
			t.Errorf("n %d: got %v", n, err)
		}
	}
}

func BenchmarkConvert(b *testing.B) {
	const n = 1 << 24
	for _, to := range tensor.DTypes {
		wide, other := cputest.Dense(tensor.Float32, n), cputest.Dense(to, n)
		cputest.Benchmark(b, "f32-"+to.Short(), func() error { return cpu.Convert(other.Array, wide.Array) }, wide, other)
		cputest.Benchmark(b, to.Short()+"-f32", func() error { return cpu.Convert(wide.Array, other.Array) }, wide, other)
	}
}

func BenchmarkCopy(b *testing.B) {
	for name, layout := range map[string]tensor.Layout{
		"contiguous": tensor.Dense(tensor.Float32, tensor.Shape{1024, 1024}, nil),
		"transposed": tensor.Dense(tensor.Float32, tensor.Shape{1024, 1024}, []int{1, 0}),
		"byte-swap":  {Type: tensor.Uint8, Shape: tensor.Shape{1 << 20, 4}, Strides: []int64{4, -1}},
	} {
		x, out := cputest.New(layout), cputest.Dense(layout.Type, layout.Shape...)
		cputest.Benchmark(b, name, func() error { cpu.Copy(out.Array, x.Array); return nil }, x, out)
	}
}
