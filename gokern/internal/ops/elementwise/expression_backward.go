package elementwise

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

const backwardSource = `#include "user/dual.cuh"
using gk_float = gk::dual::Dual<float>;
using gk_double = gk::dual::Dual<double>;
struct ExpressionBackward {
  template <%s> __device__ static auto gk_formula(%s) {
    return (
#line 1 "expression"
%s
    );
  }
  template <class gk_T> __device__ static auto apply(gk_T gk_grad, gk_T %s) { return %s; }
};`

var (
	floatType = regexp.MustCompile(`\b(?:float|double)\b`)
	sizeOf    = regexp.MustCompile(`\bsizeof\b`)
)

// expressionBackward returns the operation that a name such as "elementwise_backward(x; a, x -> a * tanhf(x))" describes, or
// nil. It takes the gradient of the formula's result and then its operands, and gives the gradients of those before the
// semicolon, each in the result's shape and type.
func expressionBackward(name string) *ops.Op {
	definition, found := strings.CutPrefix(name, "elementwise_backward(")
	head, expression, split := strings.Cut(strings.TrimSuffix(definition, ")"), " -> ")
	chosen, variables, _ := strings.Cut(head, "; ")
	wanted, operands := strings.Split(chosen, ", "), strings.Split(variables, ", ")
	if !found || !split || slices.ContainsFunc(wanted, func(w string) bool { return !slices.Contains(operands, w) }) {
		return nil
	}
	prelude := backwardPrelude(wanted, operands, expression)
	op := &ops.Op{
		Name: name, Family: family,
		Params: []ops.Param{{Name: "gk_grad", Types: tensor.Floats}},
		Shapes: "gk_grad[*shape] " + strings.Join(operands, "~[*shape] ") + "~[*shape] ->" + strings.Repeat(" [*shape]", len(wanted)),
		Refine: func(args []ops.Arg, spec *ops.Spec) error {
			spec.Flops, spec.Split = int64(len(wanted)*len(operands))*args[0].Count(), &ops.Split{}
			return nil
		},
		GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
			m := Map{Name: "elementwise_backward", Formula: "ExpressionBackward", Prelude: prelude, Compute: out[0].Type.Compute(), Promoted: true}
			if len(out) == 1 {
				m.Plan(b, out[0], args...)
			} else {
				m.planPair(b, args, out...)
			}
			return nil
		},
	}
	for _, operand := range operands {
		op.Params = append(op.Params, ops.Param{Name: operand, Role: ops.Operand})
	}
	for _, operand := range wanted {
		op.Results = append(op.Results, ops.Result{Name: "gk_grad_" + operand, Like: "gk_grad", Order: append([]string{"gk_grad"}, operands...)})
	}
	if op.Declare() != nil {
		return nil
	}
	return op
}

func backwardPrelude(wanted, operands []string, expression string) string {
	var types, params, gradients []string
	for i, operand := range operands {
		types, params = append(types, fmt.Sprintf("class gk_T%d", i)), append(params, fmt.Sprintf("gk_T%d %s", i, operand))
	}
	for _, operand := range wanted {
		args := slices.Clone(operands)
		args[slices.Index(args, operand)] = "gk::dual::variable(" + operand + ")"
		gradients = append(gradients, "gk::dual::gradient(gk_grad, gk_formula("+strings.Join(args, ", ")+"))")
	}
	result := gradients[0]
	if len(gradients) > 1 {
		result = fmt.Sprintf("gk::Vec<gk_T, %d>{{%s}}", len(gradients), strings.Join(gradients, ", "))
	}
	// A cast must keep the derivative. A dual number has another size than its value, so sizeof must not compile.
	expression = sizeOf.ReplaceAllString(floatType.ReplaceAllString(expression, "gk_$0"), "sizeof_has_no_derivative")
	return fmt.Sprintf(backwardSource, strings.Join(types, ", "), strings.Join(params, ", "), expression, strings.Join(operands, ", gk_T "), result)
}
