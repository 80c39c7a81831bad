package experts

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

const maxExperts = 4096 // the sort keeps a histogram in shared memory

var (
	expertsParam = ops.Param{Name: "experts", Types: indices, Apart: true}
	moeParams    = slices.Concat([]ops.Param{input}, layerParams("gate_up", "gate_up_bias"), layerParams("down", "down_bias"),
		[]ops.Param{expertsParam, {Name: "weights", Types: tensor.Floats, Apart: true}}, gateParams,
		[]ops.Param{{Name: "residual", Like: "x", Optional: true}})
)

// MoE sums, for each token, weights times down(gate(gate_up(x))) of its experts, and adds the residual. The number of
// experts stands for none.
var MoE = ops.Register(&ops.Op{
	Name: "moe", Family: family, Params: moeParams, Variants: variants, InPlace: true,
	Results:  []ops.Result{{Name: "out"}},
	Autocast: []string{"x", "gate_up", "gate_up_bias", "down", "down_bias", "residual"},
	Tokens:   []string{"x", "experts", "weights", "residual"},
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		c, err := readMixture(args)
		if err != nil {
			return err
		}
		out, pairs := tensor.Dense(c.x.Type, c.x.Shape, nil), c.keys.Count()
		spec.Results, spec.Flops = []tensor.Layout{out}, 6*pairs*c.down.n*c.down.k
		spec.Bytes = c.gateUp.bytesOf(pairs) + c.down.bytesOf(pairs) + c.x.Bytes() + (1+ops.Bit(c.residual.Present()))*out.Bytes()
		return nil
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		c, _ := readMixture(args)
		return c.planGPU(b, out[0])
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		c, _ := readMixture(args)
		if out[0].Type == tensor.Float64 {
			return func(m ops.Memory) error { return mixOnCPU[float64](m, c, out[0]) }
		}
		return func(m ops.Memory) error { return mixOnCPU[float32](m, c, out[0]) }
	},
	Samples: func(add func(...ops.Arg)) {
		const experts, hidden, inner, topK = 128, 2048, 768, 8
		for _, each := range []struct{ tokens, bits int64 }{{1, 0}, {32, 4}, {8192, 0}} {
			t := tensor.BFloat16
			add(slices.Concat([]ops.Arg{samples.Array(t, each.tokens, hidden)}, sampleLayer(t, experts, 2*inner, hidden, each.bits),
				sampleLayer(t, experts, hidden, inner, each.bits),
				[]ops.Arg{samples.Array(tensor.Int64, each.tokens, topK), samples.Array(tensor.Float32, each.tokens, topK)}, sampleGate, []ops.Arg{samples.None})...)
		}
	},
})

// mixture is a call of MoE. A pair is a token and one of its choices, and keys has each pair's expert.
type mixture struct {
	x, keys, weights, residual ops.View
	gateUp, down               layer
	gate
}

func readMixture(args []ops.Arg) (c mixture, err error) {
	c = mixture{x: args[0].View, keys: args[9].View, weights: args[10].View, gate: readGate(args[11:]), residual: args[15].View}
	if c.gateUp, err = readLayer(c.x, moeParams[1:], args[1:]); err != nil {
		return c, err
	}
	if c.down, err = readLayer(c.x, moeParams[5:], args[5:]); err != nil {
		return c, err
	}
	refuse := func(format string, values ...any) (mixture, error) {
		return c, fault.New(fault.Value, format, values...)
	}
	switch d := c.down; {
	case c.x.Rank() != 2 || c.x.Shape[1] != d.n || !slices.Equal(c.gateUp.shape(), tensor.Shape{d.experts, 2 * d.k, d.n}):
		return refuse("x, gate_up and down have shapes %v, %v and %v, but must be (tokens, H), (E, 2I, H) and (E, H, I)",
			c.x.Shape, c.gateUp.shape(), d.shape())
	case c.keys.Rank() != 2 || c.keys.Shape[0] != c.x.Shape[0] || !slices.Equal(c.keys.Shape, c.weights.Shape):
		return refuse("experts and weights have shapes %v and %v, but both must be (%d, top_k)", c.keys.Shape, c.weights.Shape, c.x.Shape[0])
	case c.residual.Present() && !slices.Equal(c.residual.Shape, c.x.Shape):
		return refuse("residual has shape %v, but must have x's shape %v", c.residual.Shape, c.x.Shape)
	}
	return c, checkRouting(c.keys, c.down.experts)
}

func checkRouting(keys ops.View, experts int64) error {
	if experts > maxExperts || keys.Count() > maxSide {
		return fault.New(fault.Value, "there are %d experts and %d choices of them, but can be at most %d and 2^30", experts, keys.Count(), maxExperts)
	}
	return nil
}
