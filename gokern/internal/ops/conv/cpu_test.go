package conv

import (
	"math"
	"math/rand/v2"
	"runtime"
	"testing"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// hostCase is a call of conv2d. The stride, padding and dilation are by height, then width.
type hostCase struct {
	x, weight                 tensor.Shape
	stride, padding, dilation [2]int64
}

var unit = [2]int64{1, 1}

// hostCases reach every method, and several blocks of each along every axis.
var hostCases = []hostCase{
	{tensor.Shape{1, 1, 1, 1}, tensor.Shape{1, 1, 5, 5}, unit, [2]int64{2, 2}, unit},
	{tensor.Shape{3, 4, 9, 11}, tensor.Shape{7, 4, 3, 2}, unit, [2]int64{1, 4}, unit},
	{tensor.Shape{2, 140, 4, 5}, tensor.Shape{6, 70, 3, 3}, [2]int64{2, 1}, unit, [2]int64{1, 2}},
	{tensor.Shape{1, 2, 1, 40}, tensor.Shape{263, 2, 1, 1}, [2]int64{1, 3}, [2]int64{0, 0}, unit},
	{tensor.Shape{2, 19, 7, 14}, tensor.Shape{19, 1, 7, 7}, unit, [2]int64{3, 3}, unit},
	{tensor.Shape{2, 7, 12, 9}, tensor.Shape{21, 1, 4, 3}, [2]int64{3, 2}, [2]int64{5, 0}, [2]int64{2, 3}},
	{tensor.Shape{2, 131, 3, 5}, tensor.Shape{131, 1, 2, 3}, [2]int64{1, 2}, unit, unit},
	{tensor.Shape{1, 2, 2, 70}, tensor.Shape{50, 2, 2, 2}, unit, unit, unit},
	{tensor.Shape{3, 6, 23, 10}, tensor.Shape{4, 3, 1, 1}, unit, [2]int64{}, unit},
	{tensor.Shape{1, 1, 19, 300}, tensor.Shape{1, 1, 2, 2}, unit, unit, unit},
	{tensor.Shape{1, 2, 1, 4200}, tensor.Shape{2, 1, 1, 3}, [2]int64{1, 2}, [2]int64{0, 2}, unit},
	{tensor.Shape{1, 42, 8, 9}, tensor.Shape{18, 7, 3, 2}, [2]int64{1, 2}, unit, unit},
	{tensor.Shape{1, 37, 9, 9}, tensor.Shape{2, 37, 2, 3}, unit, unit, [2]int64{2, 1}},
	{tensor.Shape{1, 2, 1, 1100}, tensor.Shape{2, 1, 1, 1030}, unit, [2]int64{0, 0}, unit},
	{tensor.Shape{2, 3, 2, 3}, tensor.Shape{3, 1, 3, 3}, unit, [2]int64{mostSetting, mostSetting}, [2]int64{mostSetting, mostSetting}},
	{tensor.Shape{2, 3, 2, 3}, tensor.Shape{3, 1, 1, 2}, [2]int64{mostSetting, mostSetting}, [2]int64{mostSetting, mostSetting}, unit},
}

func (c hostCase) groups() int64 { return c.x[channelAxis] / c.weight[channelAxis] }

// operands returns x, the weight and the bias, in random layouts.
func (c hostCase) operands(rng *rand.Rand, t tensor.DType, draw func() float64) (arrays [3]cputest.Array) {
	for i, shape := range []tensor.Shape{c.x, c.weight, c.weight[:1]} {
		arrays[i] = cputest.New(cputest.RandomLayout(rng, t, shape))
		for index := range cputest.Indices(shape) {
			arrays[i].Set(index, cputest.Float(draw()).To(t))
		}
	}
	return arrays
}

func (c hostCase) run(t *testing.T, rng *rand.Rand, arrays [3]cputest.Array) (cputest.Array, error) {
	return c.runInto(t, arrays, func(shape tensor.Shape) tensor.Layout { return cputest.RandomLayout(rng, arrays[0].Type, shape) })
}

func (c hostCase) runInto(t *testing.T, arrays [3]cputest.Array, layout func(tensor.Shape) tensor.Layout) (cputest.Array, error) {
	args, memory := []ops.Arg{3: {Kind: ops.Int, Int: c.groups()}, 4: {}}, []ops.Pointer{}
	for i, a := range arrays {
		args[i], memory = ops.View{Layout: a.Layout, Buffer: i}.AsArg(), append(memory, a.Data)
	}
	for axis := range 2 {
		for _, setting := range [][2]int64{c.stride, c.padding, c.dilation} {
			args = append(args, ops.Arg{Kind: ops.Int, Int: setting[axis]})
		}
	}
	args = append(args, ops.Exact.AsArg())
	spec, err := Conv2D.Check(args)
	if err != nil {
		t.Fatal(err)
	}
	out := cputest.New(layout(spec.Results[0].Shape))
	return out, Conv2D.CPU(args, []ops.View{{Layout: out.Layout, Buffer: len(memory)}})(ops.Memory{Buffers: append(memory, out.Data)})
}

// exactly returns one element of the result, summed in float64.
func (c hostCase) exactly(arrays [3]cputest.Array, at []int64) float64 {
	sum, group := arrays[2].Get(at[1:2]).Float(), at[1]/(c.weight[0]/c.groups())
	for i := range cputest.Indices(c.weight[1:]) {
		row, col := at[2]*c.stride[0]-c.padding[0]+i[1]*c.dilation[0], at[3]*c.stride[1]-c.padding[1]+i[2]*c.dilation[1]
		if row >= 0 && row < c.x[heightAxis] && col >= 0 && col < c.x[widthAxis] {
			x := arrays[0].Get([]int64{at[0], group*c.weight[channelAxis] + i[0], row, col})
			sum += x.Float() * arrays[1].Get([]int64{at[1], i[0], i[1], i[2]}).Float()
		}
	}
	return sum
}

func TestCPUIntegersAreRoundedOnceAndNaNStaysInItsWindows(t *testing.T) {
	rng := cputest.Rand()
	for _, dtype := range tensor.DTypes[3:] {
		for _, c := range hostCases {
			arrays := c.operands(rng, dtype, func() float64 { return float64(rng.IntN(31) - 15) })
			if c.x.Count() > 1 {
				arrays[0].Set([]int64{0, 0, 0, c.x[widthAxis] - 1}, cputest.Float(math.NaN()).To(dtype))
			}
			out, err := c.run(t, rng, arrays)
			out.Check(t, err, func(at []int64) cputest.Value {
				return cputest.Float(c.exactly(arrays, at)).To(dtype)
			}, arrays[0].Array, arrays[1].Array)
		}
	}
}

// Random layouts are seldom dense, and some methods take only those that are.
func TestCPUDenseLayouts(t *testing.T) {
	rng := cputest.Rand()
	for i, order := range [][]int{nil, channelsLast} {
		for _, c := range hostCases[:9] {
			var arrays [3]cputest.Array
			dtype := []tensor.DType{tensor.Float64, tensor.Float32}[i]
			dense := func(shape tensor.Shape) tensor.Layout { return tensor.Dense(dtype, shape, order) }
			for j, layout := range []tensor.Layout{dense(c.x), dense(c.weight), tensor.Dense(dtype, c.weight[:1], nil)} {
				arrays[j] = cputest.New(layout)
				for index := range cputest.Indices(layout.Shape) {
					arrays[j].Set(index, cputest.Float(float64(rng.IntN(31)-15)).To(dtype))
				}
			}
			out, err := c.runInto(t, arrays, dense)
			out.Check(t, err, func(at []int64) cputest.Value { return cputest.Float(c.exactly(arrays, at)).To(dtype) })
		}
	}
}

func TestCPUBitsDoNotDependOnTheCores(t *testing.T) {
	rng := cputest.Rand()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, weight := range []tensor.Shape{{40, 20, 3, 3}, {20, 1, 9, 9}} {
		c := hostCase{tensor.Shape{3, 20, 30, 31}, weight, unit, unit, unit}
		arrays := c.operands(rng, tensor.Float32, rng.NormFloat64)
		runtime.GOMAXPROCS(1)
		alone, err := c.run(t, rng, arrays)
		if err != nil {
			t.Fatal(err)
		}
		runtime.GOMAXPROCS(5)
		shared, err := c.run(t, rng, arrays)
		shared.Check(t, err, alone.Get)
	}
}

func TestCPULongSumsDoNotDrift(t *testing.T) {
	cputest.EachLongSums(t, func(s cputest.LongSums) {
		images, filters := s.Terms(5, 1<<17, 1<<19), s.Terms(6, 1<<17, 1<<19)
		arrays := [3]cputest.Array{images.Arranged(4, batchAxis, channelAxis), filters.Arranged(4, batchAxis, channelAxis), cputest.Of(s.Type, tensor.Shape{6}, 0, 0, 0, 0, 0, 0)}
		out, err := hostCase{arrays[0].Shape, arrays[1].Shape, unit, [2]int64{}, unit}.run(s.T, cputest.Rand(), arrays)
		s.Check(out, err, 4, 24, func(i []int64) float64 { return images.Dot(i[0], filters, i[1]) })
	})
}
