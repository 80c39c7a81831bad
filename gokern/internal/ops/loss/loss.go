// Package loss holds cross entropy, alone and fused with the output layer before it. A target that is no class is an error on
// the CPU, and nothing is written. A GPU could not report it without a wait, so there it gives NaN.
package loss

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// CrossEntropy is the loss of logits whose last axis has the classes.
var CrossEntropy = define(crossEntropy, &ops.Op{
	Name: "cross_entropy", Params: ofLogits, Results: theLoss,
	Samples: func(add func(...ops.Arg)) {
		for _, t := range tensor.Floats {
			add(sampleOfLogits(samples.Array(t, 4096, 50257))...)
		}
		add(sampleOfLogits(samples.Array(tensor.BFloat16, 1<<20, 21))...)
	},
})

// CrossEntropyBackward gives the logits' gradient from the loss's.
var CrossEntropyBackward = define(crossEntropy, &ops.Op{
	Name: "cross_entropy_backward", Internal: true, Params: slices.Concat(ofLogits, []ops.Param{grad}),
	Results: []ops.Result{{Name: "logits_grad"}},
	Samples: func(add func(...ops.Arg)) {
		for _, t := range []tensor.DType{tensor.Float32, tensor.Float64} {
			add(append(sampleOfLogits(samples.Array(t, 4096, 50257)), samples.Array(t))...)
		}
		add(append(sampleOfLogits(samples.Array(tensor.Float32, 1<<20, 21)), samples.Array(tensor.Float32))...)
	},
})

// LinearCrossEntropy is the loss of x @ weightᵀ + bias.
var LinearCrossEntropy = define(linearCrossEntropy, &ops.Op{
	Name: "linear_cross_entropy", Params: ofLayer, Results: theLoss, Autocast: []string{"x", "weight", "bias"},
	Samples: func(add func(...ops.Arg)) { add(sampleOfLayer(samples.None)...) },
})

// WithGradients also gives the gradients of that loss's mean or sum that its flags ask for. Those of float16 arrays would
// underflow before the loss is scaled, so they are float32, and are those of [halfScale] times the sum.
var WithGradients = define(linearCrossEntropy, &ops.Op{
	Name: "linear_cross_entropy_with_gradients", Internal: true, Params: slices.Concat(ofLayer, needs),
	Results:  slices.Concat(theLoss, gradients),
	Autocast: []string{"x", "weight", "bias"},
	Samples: func(add func(...ops.Arg)) {
		add(append(sampleOfLayer(samples.None), samples.Setting(1), samples.Setting(1), samples.Setting(0))...)
	},
})

// LinearCrossEntropyBackward gives the gradients from the loss's, for which it computes the logits again.
var LinearCrossEntropyBackward = define(linearCrossEntropy, &ops.Op{
	Name: "linear_cross_entropy_backward", Internal: true, Params: slices.Concat(ofLayer, needs, []ops.Param{grad}), Results: gradients,
	Samples: func(add func(...ops.Arg)) {
		add(append(sampleOfLayer(ops.Constant(30)), samples.Setting(1), samples.Setting(0), samples.Setting(0), samples.Array(tensor.Float32))...)
	},
})

const (
	halfScale = 1 << 15 // the greatest power of two that float16 has
	longest   = 1 << 30 // of the rows, and of a row
)

var (
	target   = ops.Param{Name: "target", Types: tensor.Types{tensor.Int32, tensor.Int64}}
	grad     = ops.Param{Name: "grad", Types: tensor.Types{tensor.Float32, tensor.Float64}}
	settings = []ops.Param{
		{Name: "ignore_index", Role: ops.Integer}, {Name: "reduction", Role: ops.Word, Choices: []string{"mean", "sum", "none"}},
		{Name: "label_smoothing", Role: ops.Scalar, Optional: true},
	}
	ofLogits = slices.Concat([]ops.Param{{Name: "logits", Types: tensor.Floats}, target}, settings)
	ofLayer  = slices.Concat([]ops.Param{
		{Name: "x", Types: tensor.Floats}, {Name: "weight", Like: "x"}, target, {Name: "bias", Like: "x", Optional: true},
		{Name: "softcap", Role: ops.Scalar, Optional: true},
	}, settings)
	needs = []ops.Param{{Name: "needs_x", Role: ops.Flag}, {Name: "needs_weight", Role: ops.Flag}, {Name: "needs_bias", Role: ops.Flag}}

	theLoss   = []ops.Result{{Name: "out"}}
	gradients = []ops.Result{
		{Name: "x_grad", If: "needs_x"}, {Name: "weight_grad", If: "needs_weight", ZeroIfEmpty: []string{"target"}},
		{Name: "bias_grad", If: "needs_bias", ZeroIfEmpty: []string{"target"}},
	}
)

func sampleOfLogits(logits ops.Arg) []ops.Arg {
	return []ops.Arg{logits, samples.Array(tensor.Int64, logits.Shape[0]), samples.Setting(-100), samples.Text("mean"), samples.None}
}

func sampleOfLayer(softcap ops.Arg) []ops.Arg {
	return []ops.Arg{
		samples.Array(tensor.BFloat16, 8192, 2048), samples.Array(tensor.BFloat16, 128256, 2048), samples.Array(tensor.Int64, 8192),
		samples.None, softcap, samples.Setting(-100), samples.Text("mean"), samples.None,
	}
}

// call is any of these operations' arguments and results. What it lacks is None, or not present.
type call struct {
	x, weight, bias, target, grad     ops.View // without a weight, x is the logits
	softcap, smoothing                ops.Arg
	ignoreIndex                       int64
	reduction                         string
	loss, xGrad, weightGrad, biasGrad ops.View
}

func read(op *ops.Op, args []ops.Arg, out []ops.View) call {
	arg := func(name string) (found ops.Arg) {
		if i := op.Index(name); i >= 0 {
			found = args[i]
		}
		return found
	}
	c := call{
		x: args[0].View, weight: arg("weight").View, bias: arg("bias").View, target: arg("target").View, grad: arg("grad").View,
		softcap: arg("softcap"), smoothing: arg("label_smoothing"), ignoreIndex: arg("ignore_index").Int, reduction: arg("reduction").Text,
	}
	results := map[string]*ops.View{"out": &c.loss, "logits_grad": &c.xGrad, "x_grad": &c.xGrad, "weight_grad": &c.weightGrad, "bias_grad": &c.biasGrad}
	for i, v := range out {
		*results[op.Results[i].Name] = v
	}
	return c
}

func define(steps func(call, backEnd), op *ops.Op) *ops.Op {
	op.Family = "loss"
	op.Refine = func(args []ops.Arg, spec *ops.Spec) error {
		c := read(op, args, nil)
		if err := c.check(op.Params[0].Name); err != nil {
			return err
		}
		return c.layOut(op, args, spec)
	}
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		g := &onGPU{Builder: b, parts: map[string]*ops.Builder{}}
		steps(read(op, args, out), g)
		return g.err
	}
	op.CPU = func(args []ops.Arg, out []ops.View) ops.Task {
		c := read(op, args, out)
		return func(m ops.Memory) error { return c.runOnCPU(m, steps) }
	}
	return ops.Register(op)
}

func (c call) classes() int64 {
	if c.weight.Present() {
		return c.weight.Shape[0]
	}
	return c.x.Shape[c.x.Rank()-1]
}

func (c call) differentiates() bool {
	return c.xGrad.Present() || c.weightGrad.Present() || c.biasGrad.Present()
}

func (c call) lossShape() tensor.Shape {
	if c.reduction == "none" {
		return c.target.Shape
	}
	return tensor.Shape{}
}

func (c call) check(name string) error {
	last := c.x.Rank() - 1
	switch {
	case last < 0:
		return fault.New(fault.Value, "%s has shape %v, but needs an axis", name, c.x.Shape)
	case !slices.Equal(c.target.Shape, c.x.Shape[:last]):
		return fault.New(fault.Value, "%s has shape %v and target has shape %v, but that must be %v", name, c.x.Shape, c.target.Shape, c.x.Shape[:last])
	case c.weight.Present() && (c.weight.Rank() != 2 || c.weight.Shape[1] != c.x.Shape[last]):
		return fault.New(fault.Value, "x has shape %v and weight has shape %v, but that must be (classes, %d)", c.x.Shape, c.weight.Shape, c.x.Shape[last])
	case c.bias.Present() && !slices.Equal(c.bias.Shape, c.weight.Shape[:1]):
		return fault.New(fault.Value, "bias has shape %v, but must have shape (%d,), as weight has shape %v", c.bias.Shape, c.classes(), c.weight.Shape)
	case c.classes() == 0 || max(c.classes(), c.target.Count()) > longest:
		return fault.New(fault.Value, "there are %d classes and %d targets, but must be 1 to 2^30 classes, and at most 2^30 targets", c.classes(), c.target.Count())
	case c.grad.Present() && c.grad.Type != c.x.Type.Compute():
		return fault.New(fault.Type, "grad is %v, but the loss is %v", c.grad.Type, c.x.Type.Compute())
	case c.grad.Present() && !slices.Equal(c.grad.Shape, c.lossShape()):
		return fault.New(fault.Value, "grad has shape %v, but the loss has shape %v", c.grad.Shape, c.lossShape())
	}
	return nil
}

func (c call) layOut(op *ops.Op, args []ops.Arg, spec *ops.Spec) error {
	shapes := map[string]tensor.Shape{
		"out": c.lossShape(), "logits_grad": c.x.Shape, "x_grad": c.x.Shape, "weight_grad": c.weight.Shape, "bias_grad": {c.classes()},
	}
	products := ops.Bit(c.weight.Present())
	for _, r := range op.Results {
		if r.If != "" && args[op.Index(r.If)].Int == 0 {
			continue
		}
		t := c.x.Type
		if r.Name == "out" || (t == tensor.Float16 && !c.grad.Present()) {
			t = t.Compute()
		}
		spec.Results = append(spec.Results, tensor.Dense(t, shapes[r.Name], nil))
		products += ops.Bit(r.Name == "x_grad" || r.Name == "weight_grad")
	}
	if len(spec.Results) == 0 {
		return fault.New(fault.Value, "no gradient is asked for")
	}
	spec.Flops = 2 * products * c.x.Count() * c.classes()
	return nil
}
