package indexing

import (
	"fmt"
	"slices"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// WriteCache stores tokens' keys and values in the slots of a paged cache. It skips a token whose slot is invalid, and of
// those that share a slot, all but the last. An FP8 cache stores them divided by their scales.
var WriteCache = ops.Register(&ops.Op{
	Name: "write_cache", Family: "indexing",
	Params: append([]ops.Param{
		{Name: "k_cache", Types: tensor.Floats.And(tensor.Float8s...), Mutated: true, UnchangedIfEmpty: []string{"k"}},
		{Name: "v_cache", Like: "k_cache", Mutated: true, UnchangedIfEmpty: []string{"v"}},
		{Name: "k", Types: tensor.Floats}, {Name: "v", Like: "k"}, {Name: "slots", Types: indices.Types},
	}, ops.HeadScaleParams...),
	Shapes: "k_cache[pages,page_size,kv_heads,dim] v_cache[pages,page_size,kv_heads,value_dim] " +
		"k[tokens,kv_heads,dim] v[tokens,kv_heads,value_dim] slots[tokens] " + ops.HeadScaleShapes + " ->",
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		cache, rows := args[0].Type, args[2].Type
		if cache != rows && !cache.IsFloat8() {
			return fault.New(fault.Type, "k_cache is %v and k is %v, but they must be alike, or the cache FP8", cache, rows)
		}
		spec.Bytes = (args[2].Count()+args[3].Count())*(cache.Size()+rows.Size()) + args[4].Bytes()
		return ops.CheckHeadScales(cache, [2]ops.Arg(args[5:]))
	},
	GPU: func(b *ops.Builder, args []ops.Arg, _ []ops.View) error {
		newCacheWrite(args).planGPU(b)
		return nil
	},
	CPU: func(args []ops.Arg, _ []ops.View) ops.Task { return newCacheWrite(args).onCPU },
	Samples: func(add func(...ops.Arg)) {
		cache, rows := samples.Array(tensor.BFloat16, 4096, 16, 8, 128), samples.Array(tensor.BFloat16, 8192, 8, 128)
		add(cache, cache, rows, rows, samples.Array(tensor.Int64, 8192), samples.None, samples.None)
		cache = samples.Array(tensor.Float8E4M3, cache.Shape...)
		add(cache, cache, rows, rows, samples.Array(tensor.Int64, 8192), ops.Constant(0.1), samples.Array(tensor.Float32, 8))
	},
})

// cacheWrite is a checked call, with the keys first and then the values.
type cacheWrite struct {
	caches, rows       [2]ops.View
	slots              ops.View
	capacity, pageSize int64
	scales             [2]ops.Arg
}

func newCacheWrite(args []ops.Arg) cacheWrite {
	pages := args[0].Shape
	return cacheWrite{[2]ops.View{args[0].View, args[1].View}, [2]ops.View{args[2].View, args[3].View}, args[4].View, pages[0] * pages[1], pages[1], [2]ops.Arg(args[5:])}
}

// vectorWidth returns the most elements that one aligned access of every array can take.
func (w cacheWrite) vectorWidth() int64 {
	width := int64(ops.Alignment)
	for _, v := range slices.Concat(w.caches[:], w.rows[:]) {
		if v.Count() > 0 {
			width = min(width, alongRows(v).Vector)
		}
	}
	return width
}

func (w cacheWrite) planGPU(b *ops.Builder) {
	const mostTokens = 128
	element, cache, tokens, vector := w.rows[0].Type, w.caches[0].Type, w.slots.Count(), w.vectorWidth()
	// Every block reads the slots after its own, so there are no more blocks than the GPU holds at once.
	perBlock := b.Knob("tokens_per_block", min(ops.CeilDiv(tokens, 2*b.GPU.SMs), mostTokens), 1, mostTokens)
	p, longest := new(ops.Params), int64(0)
	for i, rows := range w.rows {
		transfer, perHead := new(ops.Params).Address("cache", w.caches[i]).Address("rows", rows), rows.Shape[2]/vector
		for axis := range w.caches[i].Rank() {
			transfer.Stride("cache_strides", w.caches[i], axis)
		}
		for axis := range rows.Rank() {
			transfer.Stride("row_strides", rows, axis)
		}
		perToken := rows.Shape[1] * perHead
		p.Struct([]string{"keys", "values"}[i], transfer.Int("token_vectors", perToken).Divisor("per_token", max(perToken, 1)).Divisor("per_head", max(perHead, 1)))
		longest = max(longest, perBlock*perToken)
	}
	threads := b.Threads(256)
	unroll, g := b.Unroll(4), ops.Grid(tokens, perBlock, threads)
	g.Grid[1] = 2
	b.Launch(ops.Kernel{
		Name: fmt.Sprintf("write_cache_%sx%d", cache.Short(), vector), Header: "indexing/write_cache.cuh", Design: "WriteCache",
		Config: ops.Config{
			"Element": element, "Cache": cache, "Slot": w.slots.Type, "Threads": threads, "Unroll": unroll, "VectorWidth": vector, "MostTokens": mostTokens,
			"Index": ops.Index(longest + unroll*threads),
		},
	}, g, p.Address("slots", w.slots).Stride("slot_step", w.slots, 0).Int("tokens", tokens).Int("tokens_per_block", perBlock).
		Int("capacity", w.capacity).Int("page_size", w.pageSize).HeadScales(w.scales))
}

// onCPU gives each goroutine a share of the slots, whose tokens it writes in order.
func (w cacheWrite) onCPU(m ops.Memory) error {
	slots, err := readIntegers(m, w.slots)
	if err != nil {
		return err
	}
	shares := min(1+(w.rows[0].Count()+w.rows[1].Count())/(4*cpu.StepElements), cpu.Workers())
	return cpu.Parallel(shares, 1, func(first, end int64) {
		var q quantizer
		for token, slot := range slots {
			m.Scope.Check()
			if slot < 0 || slot >= w.capacity || slot%shares < first || slot%shares >= end {
				continue
			}
			for i, cache := range w.caches {
				to, from := m.Matrix(cache, slot), m.Matrix(w.rows[i], int64(token))
				if to.Type.IsFloat8() {
					q.store(m, to, from, w.scales[i])
					continue
				}
				for lo, hi := range cpu.Steps(m.Scope, to.Cols) {
					to.Part(0, lo, to.Rows, hi-lo).Set(from.Part(0, lo, to.Rows, hi-lo))
				}
			}
		}
	})
}

// quantizer is one goroutine's memory for writing to an FP8 cache.
type quantizer struct {
	cpu.Converter[float32]
	values cpu.Buffer[float32]
}

// store takes a token's heads.
func (q *quantizer) store(m ops.Memory, to, from cpu.Matrix, scales ops.Arg) {
	format := vec.FP8Of(to.Type)
	for head := range to.Rows {
		scale := m.HeadScale(scales, head)
		for lo, hi := range cpu.Steps(m.Scope, to.Cols) {
			for i, x := range q.Load(q.values.Take(hi-lo), from.Part(head, lo, 1, hi-lo)) {
				*(*uint8)(to.At(head, lo+int64(i))) = format.Saturate(x / scale)
			}
		}
	}
}
