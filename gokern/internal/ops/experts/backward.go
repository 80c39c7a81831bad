package experts

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// This file declares the steps of MoE's backward pass, but for its products.

var countParam = ops.Param{Name: "count", Role: ops.Size}

// Sort gives the rows of MoE's grouped products: each expert's first, each row's pair and each pair's row. Pairs with no
// expert come last.
var Sort = ops.Register(&ops.Op{
	Name: "moe_sort", Family: family, Internal: true,
	Params: []ops.Param{expertsParam, countParam},
	Results: []ops.Result{
		{Name: "offsets", Type: tensor.Int32, ZeroIfEmpty: []string{"experts"}}, {Name: "order", Type: tensor.Int32}, {Name: "positions", Type: tensor.Int32},
	},
	Shapes: "experts[tokens,top_k] -> [count+1] [tokens,top_k] [tokens,top_k]",
	Refine: func(args []ops.Arg, _ *ops.Spec) error { return checkRouting(args[0].View, args[1].Int) },
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		own, copies := denseResults(b, out)
		r := routing{keys: args[0].View, experts: args[1].Int, offsets: own[0], order: own[1], positions: own[2]}
		r.sort(b, newTileList(b, r.keys.Count(), r.experts).of(maxSide, 1))
		copies()
		return nil
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		return func(m ops.Memory) error { return sortOnCPU(m, args[0].View, args[1].Int, out) }
	},
	Samples: func(add func(...ops.Arg)) { add(samples.Array(tensor.Int64, 8192, 8), samples.Setting(128)) },
})

// Combine adds up each token's rows, given [Sort]'s positions.
var Combine = ops.Register(&ops.Op{
	Name: "moe_combine", Family: family, Internal: true,
	Params:  []ops.Param{{Name: "rows", Types: tensor.Floats}, expertsParam, {Name: "positions", Types: tensor.Types{tensor.Int32}}, countParam},
	Results: []ops.Result{{Name: "out", Like: "rows", ZeroIfEmpty: []string{"rows"}}},
	Shapes:  "rows[pairs,width] experts[tokens,top_k] positions[tokens,top_k] -> [tokens,width]",
	Refine:  checkCombination,
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		routing{keys: args[1].View, experts: args[3].Int, positions: args[2].View}.combine(b, out[0], args[0].View, ops.View{}, ops.View{})
		return nil
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		if out[0].Type == tensor.Float64 {
			return combineOnCPU[float64](args, out[0])
		}
		return combineOnCPU[float32](args, out[0])
	},
	Samples: func(add func(...ops.Arg)) {
		add(samples.Array(tensor.BFloat16, 65536, 2048), samples.Array(tensor.Int64, 8192, 8), samples.Array(tensor.Int32, 8192, 8), samples.Setting(128))
	},
})

func checkCombination(args []ops.Arg, _ *ops.Spec) error {
	if rows, keys := args[0].View, args[1].View; rows.Shape[0] != keys.Count() {
		return fault.New(fault.Value, "rows has shape %v, but needs a row for each of %v choices", rows.Shape, keys.Shape)
	}
	return checkRouting(args[1].View, args[3].Int)
}

// GateBackward differentiates weights * gate(gate_up) by row, and also gives that value.
var GateBackward = ops.Register(&ops.Op{
	Name: "moe_gate_backward", Family: family, Internal: true,
	Params: slices.Concat([]ops.Param{{Name: "grad", Types: tensor.Floats}, {Name: "gate_up", Like: "grad"}, {Name: "weights", Types: tensor.Floats}}, gateParams),
	Results: []ops.Result{
		{Name: "gate_up_grad", Like: "grad"}, {Name: "hidden", Like: "grad"},
		{
			Name: "weights_grad", Like: "grad", ZeroIfEmpty: []string{"grad"},
			Becomes: map[tensor.DType]tensor.DType{tensor.Float16: tensor.Float32, tensor.BFloat16: tensor.Float32},
		},
	},
	Shapes: "grad[rows,width] gate_up[rows,2*width] weights[rows,1] -> [rows,2*width] [rows,width] [rows,1]",
	Refine: func(args []ops.Arg, _ *ops.Spec) error { return checkSides(args[1].Shape) },
	GPU:    planGateBackward,
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		if out[0].Type == tensor.Float64 {
			return gateBackwardOnCPU[float64](args, out)
		}
		return gateBackwardOnCPU[float32](args, out)
	},
	Samples: func(add func(...ops.Arg)) {
		t := tensor.BFloat16
		add(append([]ops.Arg{samples.Array(t, 65536, 768), samples.Array(t, 65536, 1536), samples.Array(tensor.Float32, 65536, 1)}, sampleGate...)...)
	},
})
