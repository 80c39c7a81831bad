package attention

import (
	"slices"
	"strings"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Backward and VarlenBackward give the gradients of q, k and v, and each query's term of the sinks'. They take the forward call's
// arguments, its two results and their gradients, and whether the bits must repeat.
var (
	Backward = registerBackward(Attention, callOf, func(v ops.View) ops.View { return v },
		"result[batch,heads,queries,value_dim] lse[batch,heads,queries] grad[batch,heads,queries,value_dim] grad_lse[batch,heads,queries] -> "+
			"[batch,heads,queries,dim] [batch,kv_heads,keys,dim] [batch,kv_heads,keys,value_dim] [batch,heads,queries]",
		func(add func(...ops.Arg)) {
			sample := func(t tensor.DType, batch, length, dim int64, mask ops.Arg, all bool) {
				q, kv, lse := samples.Array(t, batch, 32, length, dim), samples.Array(t, batch, 8, length, dim), samples.Array(tensor.Float32, batch, 32, length)
				add(slices.Concat([]ops.Arg{q, kv, kv, mask, samples.None}, sampleSettings(32, all), sampleDropout(all),
					[]ops.Arg{q, lse, q, samples.None, samples.Setting(ops.Bit(all))})...)
			}
			sample(tensor.BFloat16, 4, 4096, 128, samples.None, false)
			sample(tensor.Float16, 1, 256, 64, samples.Array(tensor.Bool, 256, 256), true)
		})
	VarlenBackward = registerBackward(Varlen, varlenCall, packedAsDense,
		"result[tokens,heads,value_dim] lse[heads,tokens] grad[tokens,heads,value_dim] grad_lse[heads,tokens] -> "+
			"[tokens,heads,dim] [keys,kv_heads,dim] [keys,kv_heads,value_dim] [heads,tokens]",
		func(add func(...ops.Arg)) {
			x, lse := samples.Array(tensor.BFloat16, 32768, 16, 64), samples.Array(tensor.Float32, 16, 32768)
			add(slices.Concat([]ops.Arg{x, x, x, samples.Array(tensor.Int32, 17), samples.None}, sampleSettings(16, false), sampleDropout(false),
				[]ops.Arg{x, lse, x, samples.None, samples.Setting(0)})...)
		})
)

// backwardJob is a checked call of a backward pass. Its out and lse are only read.
type backwardJob struct {
	job
	grad, dq, dk, dv   ops.View
	gradLSE, sinkTerms ops.View // like lse; Type Invalid if absent
	deterministic      bool
}

// registerBackward declares a backward pass. dense gives an array the axes that it would have in a dense batch.
func registerBackward(forward *ops.Op, callOf func([]ops.Arg) call, dense func(ops.View) ops.View, shapes string, add func(func(...ops.Arg))) *ops.Op {
	count := len(forward.Params) - 1 // without the precision
	params := slices.Clone(forward.Params[:count])
	for i := range params {
		params[i].Default = ""
	}
	jobOf := func(args []ops.Arg, out []ops.View) backwardJob {
		rows := func(v ops.View) ops.View {
			if !present(v) {
				return v
			}
			return dense(v).WithAxis(dimAxis)
		}
		return backwardJob{
			job:  callOf(args[:count]).job([]ops.View{dense(args[count].View), dense(args[count+1].View)}),
			grad: dense(args[count+2].View), gradLSE: rows(args[count+3].View), deterministic: args[count+4].Int == 1,
			dq: dense(out[0]), dk: dense(out[1]), dv: dense(out[2]), sinkTerms: rows(out[3]),
		}
	}
	inputs, _, _ := strings.Cut(forward.Shapes, "->")
	gradient := func(of string, zeroIfEmpty ...string) ops.Result {
		return ops.Result{Name: "d" + of, Like: "q", Order: []string{of}, ZeroIfEmpty: zeroIfEmpty}
	}
	wide := tensor.Types{tensor.Float32}
	return ops.Register(&ops.Op{
		Name: forward.Name + "_backward", Family: "attention", Internal: true, Shapes: inputs + shapes,
		Params: append(params, ops.Param{Name: "result", Like: "q"}, ops.Param{Name: "lse", Types: wide}, ops.Param{Name: "grad", Like: "q"},
			ops.Param{Name: "grad_lse", Types: wide, Optional: true}, ops.Param{Name: "deterministic", Role: ops.Flag}),
		Results: []ops.Result{gradient("q", "grad"), gradient("k", "grad"), gradient("v", "grad"), {
			Name: "sink_terms", If: "sinks", Like: "q", ZeroIfEmpty: []string{"grad"},
			Becomes: map[tensor.DType]tensor.DType{tensor.Float16: tensor.Float32, tensor.BFloat16: tensor.Float32},
		}},
		Refine: func(args []ops.Arg, spec *ops.Spec) error {
			ahead, err := forward.Check(append(args[:count:count], ops.Arg{}))
			spec.Flops = ahead.Flops / 2 * 5
			return err
		},
		Variants: []ops.Variant{tiled, mma, wgmma},
		GPU:      func(b *ops.Builder, args []ops.Arg, out []ops.View) error { return jobOf(args, out).planGPU(b) },
		CPU:      func(args []ops.Arg, out []ops.View) ops.Task { return jobOf(args, out).onCPU },
		Samples:  add,
	})
}
