package attention

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Varlen is [Attention] within each of some sequences that are packed end to end.
var Varlen = registerRagged(varlenCall, dropoutParams, &ops.Op{
	Name: "attention_varlen", Family: "attention",
	Params: []ops.Param{
		{Name: "q", Types: tensor.Floats}, {Name: "k", Like: "q"}, {Name: "v", Like: "q"},
		{Name: "cu_seqlens_q", Types: indexTypes}, {Name: "cu_seqlens_k", Types: indexTypes, Optional: true},
	},
	Shapes: "q[tokens,heads%kv_heads,dim] k[keys,kv_heads,dim] v[keys,kv_heads,value_dim] cu_seqlens_q[offsets] cu_seqlens_k[offsets] " +
		"sinks[heads] seed[1] -> [tokens,heads,value_dim] [heads,tokens]",
	Mismatches: map[string]string{
		"rank":           "q, k and v must be (tokens, heads, dim), and the offsets (batch + 1,)",
		"kv_heads":       "k and v must have the same number of heads",
		"heads%kv_heads": "q's heads must be a multiple of those of k and v",
		"keys":           "k and v must have the same number of tokens",
		"dim":            "q and k must have the same head size",
	},
	Autocast: []string{"q", "k", "v"},
	Samples: func(add func(...ops.Arg)) { // in both, many short sequences get the tiled kernel that compiles soonest
		kv, offsets := samples.Array(tensor.BFloat16, 1<<18, 16, 128), samples.Array(tensor.Int32, 8193)
		add(slices.Concat([]ops.Arg{samples.Array(tensor.BFloat16, 32768, 16, 128), kv, kv, offsets, offsets}, sampleSettings(16, true), sampleDropout(true), []ops.Arg{samples.None})...)
	},
})

// Paged is [Attention] of packed queries over keys and values that lie in pages.
var Paged = registerRagged(scaledCall, ops.HeadScaleParams, &ops.Op{
	Name: "paged_attention", Family: "attention",
	Params: []ops.Param{
		{Name: "q", Types: tensor.Floats}, {Name: "k_cache", Like: "q", Types: tensor.Float8s}, {Name: "v_cache", Like: "k_cache"},
		{Name: "page_table", Types: indexTypes}, {Name: "kv_lengths", Types: indexTypes}, {Name: "cu_seqlens_q", Types: indexTypes, Optional: true},
	},
	Shapes: "q[tokens,heads%kv_heads,dim] k_cache[pages,page_size,kv_heads,dim] v_cache[pages,page_size,kv_heads,value_dim] " +
		"page_table[batch,most_pages] kv_lengths[batch] cu_seqlens_q[batch+1] sinks[heads] " + ops.HeadScaleShapes +
		" -> [tokens,heads,value_dim] [heads,tokens]",
	Mismatches: map[string]string{
		"rank":           "q must be (tokens, heads, dim), the caches (pages, page_size, kv_heads, dim), page_table (batch, most pages) and kv_lengths (batch,)",
		"batch":          "page_table and kv_lengths must have the same batch size",
		"pages":          "the caches must have the same number of pages",
		"page_size":      "the caches must have the same page size",
		"kv_heads":       "the caches must have the same number of heads",
		"heads%kv_heads": "q's heads must be a multiple of those of the caches",
		"dim":            "q and k_cache must have the same head size",
	},
	Samples: func(add func(...ops.Arg)) {
		sample := func(t tensor.DType, dim int64, scale ops.Arg) {
			cache := samples.Array(t, 1<<20, 16, 8, dim)
			add(slices.Concat([]ops.Arg{
				samples.Array(tensor.BFloat16, 8192, 32, dim), cache, cache,
				samples.Array(tensor.Int32, 4100, 512), samples.Array(tensor.Int32, 4100), samples.Array(tensor.Int32, 4101),
			}, sampleSettings(32, false), []ops.Arg{scale, scale, samples.None})...)
		}
		sample(tensor.BFloat16, 128, samples.None)
		sample(tensor.Float8E4M3, 32, samples.Array(tensor.Float32, 8))
	},
})

// registerRagged completes the declaration of an operation on a ragged batch. Host arrays go through a GPU whole.
func registerRagged(callOf func([]ops.Arg) call, last []ops.Param, op *ops.Op) *ops.Op {
	for _, p := range settings {
		p.Default = ""
		op.Params = append(op.Params, p)
	}
	op.Params = append(append(op.Params, last...), precisionParam())
	jobOf := func(args []ops.Arg, out []ops.View) job {
		return callOf(args).withPrecision(args).job([]ops.View{packedAsDense(out[0]), packedAsDense(out[1])})
	}
	op.Results, op.Variants = results, variants
	op.Refine = func(args []ops.Arg, spec *ops.Spec) error { return callOf(args).refineRagged(spec) }
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error { return jobOf(args, out).planGPU(b) }
	op.CPU = func(args []ops.Arg, out []ops.View) ops.Task { return jobOf(args, out).onCPU }
	return ops.Register(op)
}

// ragged is what a job has if its sequences differ in length. Its packed arrays are then a batch of one, and a cache is a
// batch of pages.
type ragged struct {
	sequences          int64
	qOffsets, kOffsets ops.View   // (sequences + 1). Without the first each has one query, and pages have none of the second.
	table              ops.View   // (sequences, most pages); Type Invalid if the keys are packed
	scales             [2]ops.Arg // of an FP8 cache's keys and values
	sameOffsets        bool       // each sequence has as many keys as queries
}

func (j *job) paged() bool     { return j.ragged != nil && present(j.table) }
func (j *job) pages() int64    { return j.k.Shape[batchAxis] }
func (j *job) pageSize() int64 { return j.k.Shape[lengthAxis] }

// asDense returns ([pages,] tokens, heads, dim) as (batch, heads, length, dim).
func asDense(v ops.View) ops.Arg {
	if v.Rank() < rank {
		v = v.WithAxis(batchAxis)
	}
	v.Layout = v.Clone()
	slices.Reverse(v.Shape[headAxis:dimAxis])
	slices.Reverse(v.Strides[headAxis:dimAxis])
	return v.AsArg()
}

// packedAsDense does the same for a packed array, or gives (heads, tokens) a batch axis.
func packedAsDense(v ops.View) ops.View {
	switch {
	case !present(v):
		return v
	case v.Rank() == 2:
		return v.WithAxis(batchAxis)
	}
	return asDense(v).View
}

func raggedCall(args []ops.Arg, r *ragged) call {
	return call{q: asDense(args[0].View), k: asDense(args[1].View), v: asDense(args[2].View), ragged: r}
}

func varlenCall(args []ops.Arg) call {
	r := &ragged{sequences: args[3].Shape[0] - 1, qOffsets: args[3].View, kOffsets: args[4].View}
	if r.sameOffsets = !present(r.kOffsets); r.sameOffsets {
		r.kOffsets = r.qOffsets
	}
	return raggedCall(args, r).withDropout(args[5:])
}

func pagedCall(args []ops.Arg) call {
	c := raggedCall(args, &ragged{sequences: args[3].Shape[0], table: args[3].View, qOffsets: args[5].View})
	c.lengths = args[4]
	return c.withSettings(args[6:])
}

// scaledCall is a pagedCall whose settings are followed by the cache's scales.
func scaledCall(args []ops.Arg) call {
	c := pagedCall(args)
	c.ragged.scales = [2]ops.Arg(args[6+len(settings):])
	return c
}

func (c call) refineRagged(spec *ops.Spec) error {
	j := c.job(nil)
	if err := ops.CheckHeadScales(j.k.Type, j.scales); err != nil {
		return err
	}
	switch {
	case j.sequences < 0:
		return fault.New(fault.Value, "cu_seqlens_q is empty, but must have one offset more than there are sequences")
	case j.sameOffsets && j.keys() != j.queries():
		return fault.New(fault.Value, "q has %d tokens and k has %d, but without cu_seqlens_k they must have as many", j.queries(), j.keys())
	case !present(j.qOffsets) && j.sequences != j.queries():
		return fault.New(fault.Value, "q has %d tokens and page_table has %d rows, but without cu_seqlens_q each sequence has one token",
			j.queries(), j.sequences)
	}
	if even := j.inEqualSequences(max(j.sequences, 1)); spec.Results[0].Count() > 0 {
		spec.Flops = max(even.flops(), 0)
		if j.paged() {
			spec.Bytes = j.q.Bytes() + spec.Results[0].Bytes() + even.k.Bytes() + even.v.Bytes()
		}
	}
	return c.checkSettings()
}

// inEqualSequences returns the shapes of a dense job in which so many sequences share the tokens and the keys evenly. The
// true lengths are on the device, so that is all that a plan can go by.
func (j job) inEqualSequences(count int64) job {
	keys := j.keys()
	if j.paged() {
		keys = min(keys, j.pages()*j.pageSize()/count)
	} else {
		keys /= count
	}
	for v, length := range map[*ops.View]int64{&j.q: ops.CeilDiv(j.queries(), count), &j.k: keys, &j.v: keys} {
		v.Shape = tensor.Shape{count, v.Shape[headAxis], length, v.Shape[dimAxis]}
	}
	j.ragged = nil
	return j
}
