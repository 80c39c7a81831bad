package vec

import "testing"

// EachImplementation runs test with this processor's assembly, if there is any, and with none.
func EachImplementation(t *testing.T, test func(*testing.T)) {
	native := simd
	defer func() { simd = native }()
	if native.mix != nil {
		t.Run("assembly", test)
	}
	simd = routines{}
	t.Run("portable", test)
}
