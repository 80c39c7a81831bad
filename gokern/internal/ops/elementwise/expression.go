package elementwise

import (
	"fmt"
	"strings"

	"gokern/gokern/internal/ops"
)

const expressionSource = `#include "common/constants.cuh"
struct Expression {
  template <class gk_T> __device__ static gk_T apply(%s) {
    auto gk_value = (
#line 1 "expression"
%s
    );
    static_assert(gk::is_float<gk_T> || !gk::is_float<decltype(gk_value)>,
                  "the operands are integers but the expression is not: convert one with astype");
    return gk_value;
  }
};`

// Expression returns the operation that a name such as "elementwise(a, x -> a * tanhf(x))" describes, or nil
// if it is not of that form. The name is the whole definition, so nothing needs registering. It also knows the names of
// [expressionBackward].
func Expression(name string) *ops.Op {
	definition, found := strings.CutPrefix(name, "elementwise(")
	variables, expression, split := strings.Cut(strings.TrimSuffix(definition, ")"), " -> ")
	if !found || !split {
		return expressionBackward(name)
	}
	operands := strings.Split(variables, ", ")
	prelude := fmt.Sprintf(expressionSource, "gk_T "+strings.Join(operands, ", gk_T "), expression)
	op := arithmetic{name: name, form: form{formula: "Expression"}, prelude: prelude, operands: operands}.op()
	if op.Declare() != nil {
		return nil
	}
	return op
}
