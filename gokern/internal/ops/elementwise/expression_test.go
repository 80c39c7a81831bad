package elementwise

import (
	"strings"
	"testing"
)

func FuzzExpression(f *testing.F) {
	for _, name := range []string{"add", "elementwise(", "elementwise( -> )", "elementwise_backward(y; x -> x)", "elementwise(a, x -> a * tanhf(x) % 2)"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		op := Expression(name)
		if op == nil || strings.HasPrefix(op.Name, "elementwise_backward(") {
			return
		}
		var operands []string
		for _, param := range op.Params {
			operands = append(operands, param.Name)
		}
		if op.Name != name || !strings.HasPrefix(name, "elementwise("+strings.Join(operands, ", ")+" -> ") {
			t.Errorf("%q gave %q of %q", name, op.Name, operands)
		}
	})
}
