// Package indexing holds the operations that take indices from an array. For those that read, an invalid one is an error on
// the CPU, and nothing is written. A GPU could not report it without a wait, so there it gives NaN.
package indexing

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/sorting"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

var (
	indices    = ops.Param{Name: "indices", Types: tensor.Types{tensor.Int32, tensor.Int64}}
	paddingIdx = ops.Param{Name: "padding_idx", Role: ops.Integer, Optional: true}
)

// Embedding gives the rows of weight that indices name. padding_idx matters only to the gradient.
var Embedding = ops.Register(&ops.Op{
	Name: "embedding", Family: "indexing",
	Params:     []ops.Param{indices, {Name: "weight", Types: tensor.Floats}, paddingIdx},
	Results:    []ops.Result{{Name: "out", Like: "weight"}},
	Shapes:     "indices[*shape] weight[rows,width] -> [*shape,width]",
	Mismatches: map[string]string{"rank": "weight must be a matrix"},
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		spec.Bytes = args[0].Bytes() + 2*spec.Results[0].Bytes()
		return checkRows(args[0], args[1].Shape[0], args[2])
	},
	GPU: planGather,
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		return func(m ops.Memory) error { return gatherOnCPU(m, out[0], args[0].View, args[1].View) }
	},
	Samples: func(add func(...ops.Arg)) {
		for _, t := range tensor.Floats {
			add(samples.Array(tensor.Int64, 4, 4096), samples.Array(t, 32000, 4096), samples.None)
		}
		for _, weight := range samples.Layouts(tensor.Float16, 64, 256) {
			add(samples.Array(tensor.Int32, 8), weight, samples.None)
		}
	},
})

// EmbeddingBackward gives the gradient of a weight of so many rows. A token whose index is invalid or padding_idx adds nothing.
var EmbeddingBackward = ops.Register(&ops.Op{
	Name: "embedding_backward", Family: "indexing", Internal: true,
	Params:  []ops.Param{indices, {Name: "grad", Types: tensor.Floats}, {Name: "rows", Role: ops.Size}, paddingIdx},
	Results: []ops.Result{{Name: "weight_grad", Like: "grad", ZeroIfEmpty: []string{"grad"}}},
	Shapes:  "indices[tokens] grad[tokens,width] -> [rows,width]",
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		spec.Flops = args[1].Count()
		return checkRows(args[0], args[2].Int, args[3])
	},
	GPU: planSums,
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		if out[0].Type == tensor.Float64 {
			return sumsOnCPU[float64](args, out[0])
		}
		return sumsOnCPU[float32](args, out[0])
	},
	Samples: func(add func(...ops.Arg)) {
		for _, t := range tensor.Floats {
			add(samples.Array(tensor.Int64, 65536), samples.Array(t, 65536, 4096), samples.Setting(32000), samples.Setting(0))
		}
	},
})

func checkRows(indices ops.Arg, rows int64, padding ops.Arg) error {
	if rows == 0 && indices.Count() > 0 {
		return fault.New(fault.Value, "weight has no rows, so no index is valid")
	}
	if padding.Kind == ops.Int && (padding.Int < -rows || padding.Int >= rows) {
		return fault.New(fault.Value, "padding_idx is %d, but weight has %d rows", padding.Int, rows)
	}
	return nil
}

// paddingRow returns the row that gets no gradient, or -1.
func paddingRow(padding ops.Arg, rows int64) int64 {
	if padding.Kind != ops.Int {
		return -1
	}
	return (padding.Int + rows) % rows
}

// alongRows returns loops with the last axis innermost, in the widest vectors that the first view takes whole.
func alongRows(views ...ops.View) ops.Loops {
	loops := ops.NewLoops(views[0].Rank()-1, views...)
	loops.Walk, loops.Vector = loops.WithInnermost(loops.Kept), ops.Alignment/views[0].Type.Size()
	for loops.Access(0) != ops.Aligned {
		loops.Vector /= 2
	}
	return loops
}

// rowAccess returns how vectors of any row of a matrix can be loaded.
func rowAccess(matrix ops.View, vector int64) ops.Access {
	loops := alongRows(matrix)
	loops.Vector = vector
	return loops.Access(0)
}

func planGather(b *ops.Builder, args []ops.Arg, results []ops.View) error {
	out, keys, weight := results[0], args[0].WithAxis(args[0].Rank()), args[1].View
	loops := alongRows(out, keys.With(keys.BroadcastTo(out.Shape)), weight.With(weight.Without(0).BroadcastTo(out.Shape)))
	fillsGPU := loops.Iterations() > 4*b.GPU.SMs*b.GPU.ThreadsPerSM
	threads, unroll := b.Threads(256), b.Unroll(1+3*ops.Bit(fillsGPU && loops.KernelRank() <= 4))
	b.Launch(ops.Kernel{
		Name: fmt.Sprintf("embedding_%sx%d", out.Type.Short(), loops.Vector), Header: "indexing/embedding.cuh", Design: "Embedding",
		Config: ops.Config{
			"Element": out.Type, "Key": keys.Type, "Threads": threads, "Unroll": unroll, "VectorWidth": loops.Vector,
			"WeightAccess": rowAccess(weight, loops.Vector), "Rank": loops.KernelRank(), "Index": ops.Index(loops.Iterations()),
		},
	}, ops.Grid(loops.Iterations(), threads*unroll, threads), new(ops.Params).Address("out", out).Address("indices", keys).
		Address("weight", weight).Int("rows", weight.Shape[0]).Stride("row_stride", weight, 0).Walk("walk", loops))
	return nil
}

func planSums(b *ops.Builder, args []ops.Arg, results []ops.View) error {
	out, keys, grad := results[0], args[0].View, args[1].View
	tokens, rows, width := grad.Shape[0], out.Shape[0], out.Shape[1]
	if keys.Type == tensor.Int64 && rows <= math.MaxInt32 { // half the radix passes. Floats saturate, so invalid stays invalid.
		keys = b.Scratch(tensor.Dense(tensor.Int32, keys.Shape, nil))
		elementwise.Map{Name: "embedding_keys", Formula: "Identity", Compute: tensor.Float64}.Plan(b, keys, args[0])
	}
	sorted, err := b.Call(sorting.Sort, nil, keys.AsArg(), samples.Setting(0), samples.Setting(0), samples.Setting(1))
	if err != nil {
		return err
	}
	elementwise.Zero(b, out)
	// A chunk near the root of the tokens' number makes the longest chain of additions shortest.
	chunkBits, vector, threads := int64(max(bits.Len64(uint64(tokens))/2-1, 5)), alongRows(out).Vector, b.Threads(128)
	partials := b.Scratch(tensor.Dense(out.Type.Compute(), tensor.Shape{tokens >> chunkBits, width}, nil))
	launch := func(name string, items int64, partial bool) {
		iterations := items * (width / vector)
		b.Launch(ops.Kernel{
			Name: fmt.Sprintf("%s_%sx%d", name, out.Type.Short(), vector), Header: "indexing/embedding.cuh", Design: "EmbeddingBackward",
			Config: ops.Config{
				"Element": out.Type, "Key": keys.Type, "Threads": threads, "VectorWidth": vector,
				"GradAccess": rowAccess(grad, vector), "Partial": partial, "Index": ops.Index(iterations),
			},
		}, ops.Grid(iterations, threads, threads), new(ops.Params).Matrix("out", out).Matrix("grad", grad).Matrix("partials", partials).
			Address("keys", sorted[0]).Address("order", sorted[1]).Int("iterations", iterations).Int("tokens", tokens).Int("rows", rows).
			Int("padding_idx", paddingRow(args[3], rows)).Int("chunk_bits", chunkBits).Divisor("vectors", width/vector))
	}
	if chunks := partials.Shape[0]; chunks > 0 {
		launch("embedding_partial_sums", chunks, true)
	}
	launch("embedding_backward", tokens, false)
	return nil
}

// rowsPerGoroutine returns how many rows are worth waking one for.
func rowsPerGoroutine(width int64) int64 { return ops.CeilDiv(cpu.StepElements, width) }

// readIntegers returns an array's in row-major order.
func readIntegers(m ops.Memory, v ops.View) ([]int64, error) {
	all := cpu.Make[int64](m.Scope, v.Count())
	return all, cpu.Convert(cpu.Array{Data: unsafe.Pointer(&all[0]), Layout: tensor.Dense(tensor.Int64, v.Shape, nil), Scope: m.Scope}, m.Array(v))
}

// readIndices returns them likewise, if all are below rows.
func readIndices(m ops.Memory, v ops.View, rows int64) ([]int64, error) {
	keys, err := readIntegers(m, v)
	for lo, hi := range cpu.Steps(m.Scope, len(keys)) {
		for _, key := range keys[lo:hi] {
			if key < 0 || key >= rows {
				return nil, cmp.Or(err, fault.New(fault.Value, "indices has %d, but weight has the rows 0 to %d", key, rows-1))
			}
		}
	}
	return keys, err
}

func gatherOnCPU(m ops.Memory, out, indices, weight ops.View) error {
	keys, err := readIndices(m, indices, weight.Shape[0])
	if err != nil {
		return err
	}
	out = out.WithAxis(0)
	table, length := m.Matrix(weight, 0), out.Shape[out.Rank()-2]
	atOnce := rowsPerGoroutine(table.Cols)
	return cpu.Parallel(int64(len(keys)), atOnce, func(token, end int64) {
		for token < end {
			rows := m.Matrix(out, token/length).Part(token%length, 0, min(end-token, atOnce), table.Cols)
			for lo, hi := range cpu.Steps(m.Scope, table.Cols) {
				rows.Part(0, lo, rows.Rows, hi-lo).Gather(table.Part(0, lo, table.Rows, hi-lo), keys[token:token+rows.Rows])
			}
			token += rows.Rows
		}
	})
}

// summer is a goroutine's memory for the gradient.
type summer[T vec.Float] struct {
	cpu.Converter[T]
	cpu.Tree[T]
	run cpu.Buffer[T]
}

// sumsOnCPU links each row's tokens into a list. A task then adds up some columns of one row.
func sumsOnCPU[T vec.Float](args []ops.Arg, out ops.View) ops.Task {
	const columns, leafTerms = 2048, 16
	rows, pieces, padding := out.Shape[0], ops.CeilDiv(out.Shape[1], columns), paddingRow(args[3], out.Shape[0])
	return func(m ops.Memory) error {
		keys, err := readIndices(m, args[0].View, rows)
		if err != nil {
			return err
		}
		tokens := int64(len(keys))
		lists, next := cpu.Make[struct{ head, length int64 }](m.Scope, rows), cpu.Make[int64](m.Scope, tokens)
		for lo, hi := range cpu.Steps(m.Scope, tokens) {
			for token := lo; token < hi; token++ {
				if list := &lists[keys[token]]; keys[token] != padding {
					next[token], list.head, list.length = list.head, token, list.length+1
				}
			}
		}
		grad, result := m.Matrix(args[1].View, 0), m.Matrix(out, 0)
		return cpu.Each(m.Scope, new(sync.Pool), rows*pieces, rowsPerGoroutine(min(grad.Cols, columns)), func(w *summer[T], task int64) {
			row, column := task/pieces, task%pieces*columns
			to, token := result.Part(row, column, 1, columns), lists[row].head
			w.Store(to, w.Sum(to.Cols, lists[row].length, leafTerms, func(sums []T, lo, hi int64) {
				m.Scope.Check()
				for range hi - lo {
					vec.Add(sums, sums, w.Read(w.run.Take(to.Cols), grad.Part(token, column, 1, columns)))
					token = next[token]
				}
			}))
		})
	}
}
