package decoding

import (
	"fmt"
	"math"
	"slices"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// RotateAndCache normalises and rotates the queries and keys in qkv, stores the keys and values, and gives the queries.
//
// A row's position is ends[row] - 1, and an end of 0 marks padding. Its pages are table[owners[row]], or table[row].
var RotateAndCache = declare(&ops.Op{
	Name: "rotate_and_cache",
	Params: []ops.Param{
		{Name: "k_cache", Types: elements, Mutated: true}, {Name: "v_cache", Like: "k_cache", Mutated: true}, {Name: "qkv", Like: "k_cache"},
		{Name: "cos", Types: float32s}, {Name: "sin", Types: float32s},
		{Name: "table", Types: int32s}, {Name: "ends", Types: int32s}, {Name: "owners", Types: int32s, Optional: true},
		{Name: "q_norm", Like: "qkv", Optional: true}, {Name: "q_eps", Role: ops.Scalar}, {Name: "q_offset", Role: ops.Scalar},
		{Name: "k_norm", Like: "qkv", Optional: true}, {Name: "k_eps", Role: ops.Scalar}, {Name: "k_offset", Role: ops.Scalar},
		{Name: "heads", Role: ops.Size},
	},
	Results: []ops.Result{{Name: "q", Like: "qkv"}},
	Shapes: "k_cache[pages,page_size,kv_heads,dim] v_cache[pages,page_size,kv_heads,dim] qkv[rows,width] cos[positions,half] " +
		"sin[positions,half] table[batch,most_pages] ends[rows] owners[rows] q_norm[dim] k_norm[dim] -> [rows,heads,dim]",
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		r := rotationOf(args)
		switch spec.Bytes = 2 * r.qkv.Bytes(); {
		case 2*r.half > r.dim:
			return fault.New(fault.Value, "cos has %d columns, but a head has only %d pairs", r.half, r.dim/2)
		case r.norms[0][0].Kind != r.norms[1][0].Kind:
			return fault.New(fault.Value, "q_norm and k_norm must both be given, or neither")
		case !r.inVectors(1):
			return fault.New(fault.Value, "the rows of cos, sin, q_norm and k_norm must be contiguous")
		}
		return nil
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		rotationOf(args).planGPU(b, args, out[0])
		return nil
	},
	Samples: func(add func(...ops.Arg)) {
		eps, offset := ops.Constant(1e-6), ops.Constant(0)
		for _, t := range elements {
			cache, qkv := samples.Array(t, 4, 64, 8, 128), samples.Array(t, 8, 48*128)
			sample := func(pairs int64, owners, norm ops.Arg) {
				table := samples.Array(tensor.Float32, 1024, pairs)
				add(cache, cache, qkv, table, table, sampleInts(8, 16), sampleInts(8), owners, norm, eps, offset, norm, eps, offset, samples.Setting(32))
			}
			sample(64, samples.None, samples.Array(t, 128))
			sample(47, sampleInts(8), samples.None)
		}
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		return func(m ops.Memory) error { return rotationOf(args).onCPU(m, out[0]) }
	},
})

type rotation struct {
	caches                              []ops.Arg
	qkv, cos, sin, table, ends, owners  ops.Arg
	norms                               [2][]ops.Arg // the weight, eps and offset of the queries and of the keys
	heads, kvHeads, dim, half, pageSize int64
}

func rotationOf(args []ops.Arg) rotation {
	return rotation{
		caches: args[:2], qkv: args[2], cos: args[3], sin: args[4], table: args[5], ends: args[6], owners: args[7],
		norms: [2][]ops.Arg{args[8:11], args[11:14]},
		heads: args[14].Int, kvHeads: args[0].Shape[2], dim: args[0].Shape[3], half: width(args[3]), pageSize: args[0].Shape[1],
	}
}

func (r rotation) inVectors(vector int64) bool {
	return r.dim%vector == 0 && r.half%vector == 0 && !slices.ContainsFunc([]ops.Arg{r.qkv, r.cos, r.sin, r.norms[0][0], r.norms[1][0]},
		func(a ops.Arg) bool { return a.Kind != ops.None && !ops.InVectors(a.View, vector) })
}

func (r rotation) planGPU(b *ops.Builder, args []ops.Arg, q ops.View) {
	vector := ops.Alignment / q.Type.Size()
	for !r.inVectors(vector) {
		vector /= 2
	}
	lanes, threads := min(ops.PowerOfTwo(r.dim/vector), ops.WarpSize), b.Threads(128)
	p := addresses(new(ops.Params).Address("q", q), args, "k_cache", "v_cache", "qkv", "cos", "sin", "table", "ends", "owners")
	for i, name := range []string{"q_norm", "k_norm"} {
		norm := r.norms[i]
		p.Struct(name, new(ops.Params).Address("weight", norm[0].Or(r.qkv.View)).Number("eps", norm[1], tensor.Float64).
			Number("offset", norm[2], tensor.Float64))
	}
	b.Launch(ops.Kernel{
		Name: fmt.Sprintf("rotate_and_cache_%sx%d", q.Type.Short(), vector), Header: "decoding/rotate.cuh", Design: "RotateAndCache",
		Config: ops.Config{
			"Element": q.Type, "Threads": threads, "Lanes": lanes, "VectorWidth": vector, "Dim": r.dim, "Half": r.half,
			"Normed": r.norms[0][0].Present(),
		},
	}, tiles(q.Shape[0], (r.heads+2*r.kvHeads)*lanes, threads, threads),
		p.Stride("cos_step", r.cos.View, 0).Stride("sin_step", r.sin.View, 0).Int("heads", r.heads).Int("kv_heads", r.kvHeads).
			Int("page_size", r.pageSize).Int("most_pages", width(r.table)).Bool("has_owners", r.owners.Present()))
}

func (r rotation) onCPU(m ops.Memory, q ops.View) error {
	table, ends, owners := values[int32](m, r.table), values[int32](m, r.ends), values[int32](m, r.owners)
	normalizers := [2]func([]float32){normalizer(m, r.norms[0]), normalizer(m, r.norms[1])}
	queries, keys := r.heads*r.dim, r.kvHeads*r.dim
	return cpu.Parallel(q.Shape[0], ops.CeilDiv(cpu.StepElements, width(r.qkv)), func(lo, hi int64) {
		var converter cpu.Converter[float32]
		run, cos, sin := make([]float32, width(r.qkv)), make([]float32, r.half), make([]float32, r.half)
		load := func(to []float32, from ops.Arg, row int64) {
			converter.Load(to, m.Matrix(from.View, 0).Part(row, 0, 1, width(from)))
		}
		for row := lo; row < hi; row++ {
			m.Scope.Check()
			position, owner := int64(max(ends[row]-1, 0)), row
			load(run, r.qkv, row)
			load(cos, r.cos, position)
			load(sin, r.sin, position)
			for head := range r.heads + r.kvHeads {
				x := run[head*r.dim:][:r.dim]
				normalizers[ops.Bit(head >= r.heads)](x)
				for i, second := range x[r.half : 2*r.half] {
					x[i], x[r.half+int64(i)] = x[i]*cos[i]-second*sin[i], second*cos[i]+x[i]*sin[i]
				}
			}
			converter.Store(m.Matrix(q, row), run[:queries])
			if ends[row] == 0 {
				continue
			}
			if owners != nil {
				owner = int64(owners[row])
			}
			slot := int64(table[owner*width(r.table)+position/r.pageSize])*r.pageSize + position%r.pageSize
			converter.Store(m.Matrix(r.caches[0].View, slot), run[queries:][:keys])
			converter.Store(m.Matrix(r.caches[1].View, slot), run[queries+keys:])
		}
	})
}

// normalizer returns what applies a norm, if it has a weight, to a head.
func normalizer(m ops.Memory, norm []ops.Arg) func([]float32) {
	if !norm[0].Present() {
		return func([]float32) {}
	}
	var converter cpu.Converter[float32]
	weight, eps, offset := make([]float32, norm[0].Count()), m.Float(norm[1]), float32(m.Float(norm[2]))
	converter.Load(weight, m.Matrix(norm[0].WithAxis(0), 0))
	return func(head []float32) {
		var sum float64
		for _, x := range head {
			sum += float64(x) * float64(x)
		}
		factor := float32(1 / math.Sqrt(sum/float64(len(head))+eps))
		for i := range head {
			head[i] *= factor * (weight[i] + offset)
		}
	}
}
