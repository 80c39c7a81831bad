package attention

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// problem is a call on arrays of its own. An absent array has an Invalid type.
type problem struct {
	q, k, v, mask, lengths cputest.Array
	causal                 alignment
	window                 int64
}

func normal(rng *rand.Rand, l tensor.Layout) cputest.Array {
	var palette [61]cputest.Value
	for i := range palette {
		palette[i] = cputest.Float(rng.NormFloat64()).To(l.Type)
	}
	a := cputest.New(l)
	for index := range cputest.Indices(l.Shape) {
		a.Set(index, palette[rng.IntN(len(palette))])
	}
	return a
}

// newProblem takes the batch, heads, KV heads, queries, keys, head size and v's head size.
func newProblem(rng *rand.Rand, t tensor.DType, size [7]int64) problem {
	array := func(shape ...int64) cputest.Array { return normal(rng, cputest.RandomLayout(rng, t, shape)) }
	return problem{
		q: array(size[0], size[1], size[3], size[5]),
		k: array(size[0], size[2], size[4], size[5]),
		v: array(size[0], size[2], size[4], size[6]),
	}
}

func (p problem) resultShape() tensor.Shape {
	return append(slices.Clone(p.q.Shape[:3]), p.v.Shape[3])
}

func (p problem) run(out cputest.Array) error {
	args, memory := make([]ops.Arg, len(Attention.Params)), make([]ops.Pointer, len(Attention.Params))
	for i, a := range []cputest.Array{p.q, p.k, p.v, p.mask, p.lengths} {
		if a.Type != tensor.Invalid {
			args[i], memory[i] = ops.View{Layout: a.Layout, Buffer: i}.AsArg(), a.Data
		}
	}
	args[5] = ops.Arg{Kind: ops.Text, Text: []string{"", "bottom_right", "top_left"}[p.causal]}
	if p.causal == everyKey {
		args[5] = ops.Arg{}
	}
	if p.window > 0 {
		args[6] = ops.Arg{Kind: ops.Int, Int: p.window}
	}
	if _, err := Attention.Check(args); err != nil {
		return err
	}
	return Attention.CPU(args, []ops.View{{Layout: out.Layout, Buffer: len(args)}})(ops.Memory{Buffers: append(memory, out.Data)})
}

// row returns one row of the result, by the formula.
func (p problem) row(sequence, head, query int64) []float64 {
	valid, kvHead := p.k.Shape[2], head/(p.q.Shape[1]/p.k.Shape[1])
	if p.lengths.Type != tensor.Invalid {
		valid = min(max(p.lengths.Get([]int64{sequence}).Int(), 0), valid)
	}
	position := [...]int64{valid, query + valid - p.q.Shape[2], query}[p.causal]
	acc, total := make([]float64, p.v.Shape[3]), 0.0
	for key := range min(valid, position+1) {
		if p.window > 0 && key <= position-p.window {
			continue
		}
		var score, excess float64 // Kahan's sum, since a plain one of a wide head would err by more than is allowed
		for i := range p.q.Shape[3] {
			term := p.q.Get([]int64{sequence, head, query, i}).Float()*p.k.Get([]int64{sequence, kvHead, key, i}).Float() - excess
			score, excess = score+term, (score+term-score)-term
		}
		weight := math.Exp(score / math.Sqrt(float64(max(p.q.Shape[3], 1))))
		if at := []int64{sequence, head, query, key}; p.mask.Type == tensor.Bool {
			weight *= float64(min(p.mask.Get(at).Bits, 1))
		} else if p.mask.Type != tensor.Invalid {
			weight *= math.Exp(p.mask.Get(at).Float())
		}
		total += weight
		for i := range acc {
			acc[i] += weight * p.v.Get([]int64{sequence, kvHead, key, int64(i)}).Float()
		}
	}
	for i := range acc {
		acc[i] /= max(total, math.SmallestNonzeroFloat64)
	}
	return acc
}

// These reach each way of multiplying, several blocks and steps, stacks of heads, and keys that are cut into parts.
var cpuSizes = [][7]int64{
	{1, 1, 1, 1, 1, 1, 1}, {2, 2, 1, 3, 0, 4, 2}, {1, 2, 2, 3, 5, 0, 3}, {2, 3, 1, 1, 70, 40, 33}, {2, 4, 2, 9, 6, 5, 7},
	{1, 3, 1, 67, 60, 2, 2}, {2, 1, 1, 7, 2*stepKeys + 3, 3, 2}, {1, 2, 1, 1, 2*shortestSplit + 5, 2, 1},
	{1, 1, 1, 2, 3, widestHead + 3, 2}, {1, 1, 1, 2, 3, 2, widestHead + 5}, {19, 2, 2, 1, 3, 9, 4}, {1, 38, 19, 6, 5, 8, 3},
}

func TestCPUFollowsTheFormula(t *testing.T) {
	rng := cputest.Rand()
	for _, dtype := range tensor.DTypes[3:] {
		for _, size := range slices.Repeat(cpuSizes, 3) {
			p := newProblem(rng, dtype, size)
			if p.causal = alignment(rng.IntN(3)); p.causal != everyKey && rng.IntN(2) == 0 {
				p.window = 1 + rng.Int64N(size[4]+1)
			}
			if rng.IntN(2) == 0 {
				p.lengths = cputest.Dense([]tensor.DType{tensor.Int32, tensor.Int64}[rng.IntN(2)], size[0])
				for index := range cputest.Indices(p.lengths.Shape) {
					p.lengths.Set(index, cputest.Integer(p.lengths.Type, rng.Int64N(size[4]+3)-1))
				}
			}
			switch shape := (tensor.Shape{size[1], size[3], size[4]})[rng.IntN(3):]; rng.IntN(3) {
			case 0:
				p.mask = normal(rng, cputest.RandomLayout(rng, []tensor.DType{dtype, tensor.Float32}[rng.IntN(2)], shape))
			case 1:
				p.mask = cputest.New(cputest.RandomLayout(rng, tensor.Bool, shape))
				for index := range cputest.Indices(shape) {
					p.mask.Set(index, cputest.Value{Type: tensor.Bool, Bits: rng.Uint64N(3)})
				}
			}
			out, row := cputest.New(cputest.RandomLayout(rng, dtype, p.resultShape())), []float64{}
			out.CheckNear(t, p.run(out), func(i []int64) (float64, float64) {
				if i[3] == 0 {
					row = p.row(i[0], i[1], i[2])
				}
				return row[i[3]], cputest.Ulp(dtype, row[i[3]]) + 16*cputest.Ulp(dtype.Compute(), 1)
			})
		}
	}
}

func TestCPUBitsDoNotDependOnTheCores(t *testing.T) {
	rng := cputest.Rand()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, size := range [][7]int64{{2, 2, 1, 200, 300, 16, 16}, {1, 2, 1, 1, 3 * shortestSplit, 16, 16}} {
		p := newProblem(rng, tensor.Float32, size)
		var first cputest.Array
		for _, cores := range []int{1, 3, 64} {
			runtime.GOMAXPROCS(cores)
			out := cputest.Dense(tensor.Float32, p.resultShape()...)
			if cores == 1 {
				first = out
			}
			out.Check(t, p.run(out), first.Get)
		}
	}
}

func BenchmarkCPU(b *testing.B) {
	for name, size := range map[string][5]int64{
		"prefill": {8, 8, 1024, 1024, 64}, "decode": {8, 8, 1, 8192, 128}, "grouped decode": {8, 2, 1, 8192, 128},
	} {
		array := func(heads, length int64) cputest.Array {
			return normal(cputest.Rand(), tensor.Dense(tensor.Float32, tensor.Shape{1, heads, length, size[4]}, nil))
		}
		p := problem{q: array(size[0], size[2]), k: array(size[1], size[3]), v: array(size[1], size[3])}
		out := cputest.New(p.q.Layout)
		cputest.Benchmark(b, name, func() error { return p.run(out) }, p.q, p.k, p.v, out)
	}
}

// Every score is 0, so a result is the mean of a column of v. With 33 blocks, the keys are not cut into parts.
func TestCPULongSumsDoNotDrift(t *testing.T) {
	cputest.EachLongSums(t, func(s cputest.LongSums) {
		for _, heads := range []int64{1, 33} {
			values := s.Terms(8, 1<<18/heads, 1<<22/heads)
			keys, zero := values.Shape[1], cputest.Of(s.Type, tensor.Shape{1}, 0)
			p := problem{q: zero, k: zero, v: values.Arranged(4, dimAxis, lengthAxis)}
			p.q.Layout, p.k.Layout = zero.BroadcastTo(tensor.Shape{1, heads, 5, 1}), zero.BroadcastTo(tensor.Shape{1, heads, keys, 1})
			p.v.Layout = p.v.BroadcastTo(tensor.Shape{1, heads, keys, 8})
			out := cputest.Dense(s.Type, p.resultShape()...)
			s.Check(out, p.run(out), 4, 24, func(i []int64) float64 { return values.Sum(i[dimAxis]) / float64(keys) })
		}
	})
}
