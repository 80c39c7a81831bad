package rows

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// The backward passes. grad is the gradient of the forward result.
//
// Softmax's take that result as y, and give the gradient of x. The norms' take what was normalised as x, whose
// statistics they find again, and give its gradient plus grad_sum. Then come the gradient of weight, if weight_grad is 1,
// and that of bias, if one is given.
var (
	SoftmaxBackward    = backward("softmax_backward", "SoftmaxGradient<%s, false>", 5, "grad", "y", "dim", "scale")
	LogSoftmaxBackward = backward("log_softmax_backward", "SoftmaxGradient<%s, true>", 5, "grad", "y", "dim", "scale")

	LayerNormBackward = backward("layer_norm_backward", layerNormGradient, 16,
		"grad", "x", "grad_sum", "weight", "bias", "weight_grad", "eps")
	RMSNormBackward = backward("rms_norm_backward", "RmsNormGradient<%s>", 10,
		"grad", "x", "grad_sum", "weight", "weight_grad", "eps")
)

const layerNormGradient = "LayerNormGradient<%s>"

func backward(name, formula string, flops int64, params ...string) *ops.Op {
	d := definition{name, formula, flops, params}
	op := &ops.Op{Name: name, Internal: true, Check: d.checkBackward}
	for _, name := range params {
		op.Params = append(op.Params, ops.Param{Name: name, Role: roles[name]})
	}
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error { return d.backwardJob(args, out).planGPU(b) }
	op.CPU = func(args []ops.Arg, out []ops.View) ops.Task { return d.backwardJob(args, out).onCPU }
	return op
}

func (d definition) checkBackward(args []ops.Arg) (ops.Spec, error) {
	grad, x, last := args[0], args[1], len(args)-1
	if !grad.Type.IsFloat() {
		return ops.Spec{}, fault.New(fault.Type, "grad is %v, but must be floating-point", grad.Type)
	}
	if !args[last].IsNumber() {
		return ops.Spec{}, fault.New(fault.Type, "%s is None, but must be a number", d.params[last])
	}
	axis, err := d.axis(args)
	if err != nil {
		return ops.Spec{}, err
	}
	for i, arg := range args {
		if arg.Kind != ops.Array {
			continue
		}
		name, shape, types := d.params[i], grad.Shape, []tensor.DType{grad.Type, grad.Type.Compute()}
		switch name {
		case "y":
			types = types[:1]
		case "grad_sum":
			types = []tensor.DType{x.Type}
		case "weight", "bias":
			shape = shape[axis:]
		}
		if !slices.Contains(types, arg.Type) {
			return ops.Spec{}, fault.New(fault.Type, "%s is %v, but must be %v", name, arg.Type, types[0])
		}
		if !slices.Equal(arg.Shape, shape) {
			return ops.Spec{}, fault.New(fault.Value, "%s has shape %v, but grad has shape %v and so needs %v",
				name, arg.Shape, grad.Shape, shape)
		}
	}
	spec := ops.Spec{Results: []tensor.Layout{tensor.Dense(x.Type, x.Shape, nil)}, Flops: d.flops * x.Count()}
	for _, parameter := range d.summed(args) {
		if parameter.Kind != ops.Array || x.Count() == 0 {
			return spec, fault.New(fault.Value, "a parameter's gradient needs that parameter, and at least one row")
		}
		spec.Results = append(spec.Results, tensor.Dense(parameter.Type, parameter.Shape, nil))
	}
	return spec, nil
}

// summed returns the parameters whose gradients are wanted.
func (d definition) summed(args []ops.Arg) (parameters []ops.Arg) {
	if d.arg(args, "weight_grad").Int != 0 {
		parameters = append(parameters, d.arg(args, "weight"))
	}
	if bias := d.arg(args, "bias"); bias.Kind == ops.Array {
		parameters = append(parameters, bias)
	}
	return parameters
}

// backwardJob is a checked backward call, in which softmax's y is x.
type backwardJob struct {
	job
	weightGrad, biasGrad ops.View
}

func (d definition) backwardJob(args []ops.Arg, out []ops.View) backwardJob {
	j := backwardJob{job: job{definition: d, out: out[0], grad: args[0].View, x: args[1].View, number: args[len(args)-1]}}
	j.gradSum, j.weight = d.arg(args, "grad_sum").View, d.arg(args, "weight").View
	j.axis, _ = d.axis(args)
	if d.arg(args, "weight_grad").Int != 0 {
		j.weightGrad = out[1]
	}
	if d.arg(args, "bias").Kind == ops.Array {
		j.biasGrad = out[len(out)-1]
	}
	if j.x.Rank() == 0 {
		for _, v := range []*ops.View{&j.out, &j.x, &j.grad} {
			*v = v.With(v.BroadcastTo(tensor.Shape{1}))
		}
	}
	return j
}
