// Package attention holds scaled dot-product attention, computed without storing the scores.
package attention

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Attention is softmax(scale q kᵀ + mask) v, over the keys that each query sees.
var Attention = ops.Register(&ops.Op{
	Name: "attention", Family: "attention",
	Params: slices.Concat([]ops.Param{
		{Name: "q", Types: tensor.Floats}, {Name: "k", Like: "q"}, {Name: "v", Like: "q"},
		{Name: "mask", Like: "q", Types: tensor.Types{tensor.Bool, tensor.Float32}, Optional: true},
		{Name: "kv_lengths", Types: indexTypes, Optional: true},
	}, settings, dropoutParams, []ops.Param{precisionParam()}),
	Results: results,
	Shapes: "q[batch,heads%kv_heads,queries,dim] k[batch,kv_heads,keys,dim] v[batch,kv_heads,keys,value_dim] " +
		"mask~[batch,heads,queries,keys] kv_lengths[batch] sinks[heads] seed[1] -> [batch,heads,queries,value_dim] [batch,heads,queries]",
	Mismatches: map[string]string{
		"rank":           "each must be (batch, heads, length, dim)",
		"batch":          "their batch sizes must be equal",
		"kv_heads":       "k and v must have the same number of heads",
		"heads%kv_heads": "q's heads must be a multiple of those of k and v",
		"keys":           "k and v must have the same length",
		"dim":            "q and k must have the same head size",
	},
	Refine:   func(args []ops.Arg, spec *ops.Spec) error { return callOf(args).refine(spec) },
	Autocast: []string{"q", "k", "v", "mask"},
	Tokens:   []string{"q", "k", "v"},
	Variants: variants,
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		return callOf(args).withPrecision(args).job(out).planGPU(b)
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task { return callOf(args).job(out).onCPU },
	Samples: func(add func(...ops.Arg)) {
		sample := func(t tensor.DType, batch, heads, kvHeads, queries, keys, dim int64, mask ops.Arg, causal int64) {
			kv := samples.Array(t, batch, kvHeads, keys, dim)
			add(samples.Array(t, batch, heads, queries, dim), kv, kv, mask, samples.None, samples.Setting(causal), samples.None, samples.None,
				samples.None, samples.None, samples.None, samples.None, samples.None, samples.None)
		}
		wide, single := samples.Array(tensor.BFloat16, 2, 1, 4096, 320), samples.Array(tensor.Float32, 4, 16, 2048, 32)
		unset := make([]ops.Arg, 2+len(settings)+len(dropoutParams))
		add(slices.Concat([]ops.Arg{wide, wide, wide}, unset, []ops.Arg{samples.None})...)
		add(slices.Concat([]ops.Arg{single, single, single}, unset, []ops.Arg{ops.TF32x3.AsArg()})...)
		sample(tensor.BFloat16, 4, 32, 8, 4096, 4096, 64, samples.Array(tensor.Bool, 4096, 4096), 0)
		sample(tensor.BFloat16, 1, 32, 8, 1, 32768, 128, samples.None, 0)
		sample(tensor.BFloat16, 4, 32, 8, 4096, 4096, 128, samples.None, 1)
		sample(tensor.Float32, 4, 16, 16, 2048, 2048, 128, samples.Array(tensor.Float32, 2048, 2048), 1)
		for _, t := range []tensor.DType{tensor.Float16, tensor.Float32} {
			sample(t, 1, 8, 8, samples.Long, samples.Long, 128, samples.None, 1)
		}
	},
})

// What the three operations have in common. The settings follow their arrays.
var (
	indexTypes = tensor.Types{tensor.Int32, tensor.Int64}
	settings   = []ops.Param{
		{Name: "causal", Role: ops.Word, Optional: true, Wanted: alignments},
		{Name: "window", Role: ops.Size, Optional: true},
		{Name: "scale", Role: ops.Scalar, Optional: true},
		{Name: "softcap", Role: ops.Scalar, Optional: true, Default: "None"},
		{Name: "sinks", Like: "q", Wider: true, Optional: true, Default: "None"},
		{Name: "return_lse", Role: ops.Flag, Optional: true, Default: "None"},
	}
	results  = []ops.Result{{Name: "out", Like: "q", Order: []string{"q"}}, {Name: "lse", Type: tensor.Float32, If: "return_lse"}}
	variants = []ops.Variant{naive, tiled, mma, wgmma, decode}
)

// precisionParam is each forward pass's last parameter. The backward pass is always exact.
func precisionParam() ops.Param {
	p := ops.PrecisionParam(ops.TF32x3)
	p.Optional, p.Default = true, "None"
	return p
}

// sampleSettings returns those of a causal call, which has all the others too or none.
func sampleSettings(heads int64, all bool) []ops.Arg {
	if !all {
		return append([]ops.Arg{samples.Setting(1)}, make([]ops.Arg, len(settings)-1)...)
	}
	return []ops.Arg{samples.Setting(1), samples.Setting(1024), samples.None, ops.Constant(50), samples.Array(tensor.Float32, heads), samples.Setting(1)}
}

const alignments = `False, True, "bottom_right" or "top_left"`

// The variants.
const (
	naive  ops.Variant = "naive"
	tiled  ops.Variant = "tiled"
	mma    ops.Variant = "mma"
	wgmma  ops.Variant = "wgmma"
	decode ops.Variant = "decode"
)

// call is an operation's arguments. Those of a ragged batch have been given the axes of a dense one.
type call struct {
	q, k, v, mask, lengths                           ops.Arg
	causal, window, scale, softcap, sinks, returnLSE ops.Arg
	dropout, seed, precision                         ops.Arg
	ragged                                           *ragged
}

func callOf(args []ops.Arg) call {
	return call{q: args[0], k: args[1], v: args[2], mask: args[3], lengths: args[4]}.withDropout(args[5:])
}

// withPrecision takes it from the end of a forward pass's arguments.
func (c call) withPrecision(args []ops.Arg) call {
	c.precision = args[len(args)-1]
	return c
}

func (c call) withSettings(s []ops.Arg) call {
	c.causal, c.window, c.scale, c.softcap, c.sinks, c.returnLSE = s[0], s[1], s[2], s[3], s[4], s[5]
	return c
}

func (c call) refine(spec *ops.Spec) error {
	if err := c.checkSettings(); err != nil {
		return err
	}
	j := c.job(nil)
	split := j.split(c.mask.Rank(), len(spec.Results) > 1)
	if spec.Flops = j.flops(); !j.drops() { // a chunk would not know its place
		spec.Split = &split
	}
	return nil
}

// perQuery returns the shape of an array that has a row of the given width for each query.
func (c call) perQuery(width int64) tensor.Shape {
	return append(slices.Clone(c.q.Shape[:dimAxis]), width)
}

func (c call) checkSettings() error {
	if err := c.checkDropout(); err != nil {
		return err
	}
	causal, known := c.alignment()
	switch {
	case !known:
		return fault.New(fault.Value, "causal is %s, but must be %s", c.causal.Spelled(), alignments)
	case c.returnLSE.Int == 1 && c.v.Shape[dimAxis] == 0:
		return fault.New(fault.Value, "v has a head size of 0, but return_lse needs at least 1")
	case c.window.Kind == ops.None:
		return nil
	case c.window.Int < 1:
		return fault.New(fault.Value, "window is %d, but must be at least 1, or None", c.window.Int)
	case causal == everyKey:
		return fault.New(fault.Value, `window is %d and causal is False, but a window needs causal=True or "top_left"`, c.window.Int)
	}
	return nil
}

func (c call) alignment() (causal alignment, known bool) {
	causal, known = map[string]alignment{
		"None": everyKey, "0": everyKey, "1": bottomRight, `"bottom_right"`: bottomRight, `"top_left"`: topLeft,
	}[c.causal.Spelled()]
	return causal, known
}
