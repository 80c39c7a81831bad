package plan

import (
	"slices"
	"strings"
	"testing"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/attention"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

func (d dice) attention() Request {
	t := oneOf(d, tensor.Float16, tensor.Float16, tensor.BFloat16, tensor.BFloat16, tensor.BFloat16, tensor.Float32, tensor.Float64)
	few := func() int64 { return oneOf(d, 1, 1, 1, 2, 3, 4, 8, 1+d.Int64N(70), d.length()) }
	headSize := func() int64 {
		return oneOf(d, 64, 128, 256, 16+16*d.Int64N(16), 1+d.Int64N(260), 1+d.Int64N(1100), d.length())
	}
	batch, kvHeads, queries, keys, dim := few(), few(), d.length(), d.length(), headSize()
	heads, valueDim := kvHeads*min(few(), 1<<20), oneOf(d, dim, dim, headSize())
	scores := tensor.Shape{batch, heads, queries, keys}
	mask := d.array(oneOf(d, tensor.Bool, t, tensor.Float32), d.broadcasting(scores)...)
	causal, window := oneOf(d, ops.Arg{}, samples.Text("bottom_right"), samples.Text("top_left")), ops.Arg{}
	if causal.Kind != ops.None {
		window = d.optional(samples.Setting(oneOf(d, 1+d.length(), 1+d.length(), 1<<63-1)))
	}
	settings := []ops.Arg{
		causal, window, d.optional(ops.Constant(2)), d.optional(ops.Constant(30)), d.optional(d.array(t, heads)), samples.Setting(d.Int64N(2) * min(valueDim, 1)),
	}
	indices := func(shape ...int64) ops.Arg { return d.array(oneOf(d, tensor.Int32, tensor.Int64), shape...) }
	dropout := oneOf(d, make([]ops.Arg, 2), []ops.Arg{ops.Constant(0.1), d.array(tensor.Int64, 1)})
	precision := d.optional(ops.TF32x3.AsArg())
	eitherPass := func(forward, backward *ops.Op, out, lse tensor.Shape, args ...ops.Arg) Request {
		if args = slices.Concat(args, settings, dropout); d.IntN(3) > 0 {
			return Request{Op: forward, Args: append(args, precision)}
		}
		return Request{Op: backward, Args: append(args, d.array(t, out...), d.array(tensor.Float32, lse...), d.array(t, out...),
			d.optional(d.array(tensor.Float32, lse...)), samples.Setting(d.Int64N(2)))}
	}
	switch packed, pageSize := d.array(t, queries, heads, dim), oneOf(d, 16, 64, 1+d.Int64N(300)); d.IntN(4) {
	case 0:
		return eitherPass(attention.Varlen, attention.VarlenBackward, tensor.Shape{queries, heads, valueDim}, tensor.Shape{heads, queries},
			packed, d.array(t, keys, kvHeads, dim), d.array(t, keys, kvHeads, valueDim), indices(batch+1), indices(batch+1))
	case 1:
		cache, scale := oneOf(d, t, t, tensor.Float8E4M3, tensor.Float8E5M2), ops.Arg{}
		if cache != t {
			scale = oneOf(d, scale, ops.Constant(2), d.array(tensor.Float32, kvHeads))
		}
		return Request{Op: attention.Paged, Args: append([]ops.Arg{
			packed, d.array(cache, keys, pageSize, kvHeads, dim), d.array(cache, keys, pageSize, kvHeads, valueDim),
			indices(batch, few()), indices(batch), indices(batch + 1),
		}, append(settings, scale, scale, precision)...)}
	}
	return eitherPass(attention.Attention, attention.Backward, tensor.Shape{batch, heads, queries, valueDim}, scores[:3],
		d.array(t, batch, heads, queries, dim), d.array(t, batch, kvHeads, keys, dim), d.array(t, batch, kvHeads, keys, valueDim),
		d.optional(mask), d.optional(indices(batch)))
}

func TestRandomAttentionIsPlannedWithinTheGPUsLimits(t *testing.T) {
	tooLarge := func(r Request, p *Plan, err error) bool {
		return gridTooSmall(r, p, err) || (r.Op != attention.Attention && strings.Contains(err.Error(), "needs at most 536870912")) ||
			(r.Op.Internal && strings.Contains(err.Error(), "needs at most 268435456"))
	}
	randomFamily{call: dice.attention, excused: tooLarge}.planAtRandom(t, 2000)
}

func TestDecodeDoesNotSplitTheKeysOfManyQueries(t *testing.T) {
	for _, tokens := range []int64{20_000, 50_000, 128 << 10} {
		x, args := samples.Array(tensor.BFloat16, 1, 1, tokens, 128), make([]ops.Arg, len(attention.Attention.Params))
		args[0], args[1], args[2], args[5] = x, x, x, samples.Text("bottom_right")
		onlySource(t, Request{Op: attention.Attention, Args: args, Variant: "decode"}) // a merge would be a second launch
	}
}

func TestPagedScratchFollowsTheResultAndNotTheCache(t *testing.T) {
	for _, size := range [][5]int64{{1, 1, 32, 8, 128}, {64, 64, 128, 1, 256}, {8192, 300, 64, 8, 64}, {256, 16, 32, 8, 128}} {
		tokens, batch := size[0], size[1]
		q, cache := samples.Array(tensor.BFloat16, tokens, size[2], size[4]), samples.Array(tensor.BFloat16, 1<<20, 16, size[3], size[4])
		args := make([]ops.Arg, len(attention.Paged.Params))
		copy(args, []ops.Arg{
			q, cache, cache, samples.Array(tensor.Int32, batch, 1<<16), samples.Array(tensor.Int32, batch), samples.Array(tensor.Int32, batch+1),
		})
		for i := range args {
			args[i].Buffer = i
		}
		for _, gpu := range samples.GPUs {
			p, err := Make(Request{Op: attention.Paged, Args: args, Variant: ops.Default, GPU: &gpu})
			if err != nil || p.Scratch > 2*q.Bytes()+16<<20 {
				t.Fatalf("%v on %s: %v, %+v", size, gpu.Name, err, p)
			}
		}
	}
}
