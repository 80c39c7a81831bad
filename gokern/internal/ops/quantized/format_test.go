package quantized

import (
	"fmt"
	"testing"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
)

func FuzzFormat(f *testing.F) {
	for _, text := range []string{"", "v3 1", "v2 5 64 mxfp4 32 none uint8 bfloat16", "v2 5 7 fp8 0 none float32 float16",
		"v1 14336 4096 uint4 128 packed bfloat16 bfloat16", "v1 0 0 int8 0 none float16 float32",
		"v1 1099511627776 1099511627776 int8 1 wide float64 float64", "v1 -1 9223372036854775807 int4 1 wide float32 uint8"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parseFormat(ops.Arg{Kind: ops.Text, Text: text})
		if err != nil {
			if fault.KindOf(err) != fault.Value {
				t.Errorf("%q gave %v", text, err)
			}
			return
		}
		if got.slabs()*slabRows < got.n || got.groups()*got.group < got.k || got.slabBytes()/slabRows < got.k/2 {
			t.Errorf("%q has %d slabs of %d bytes, in %d groups", text, got.slabs(), got.slabBytes(), got.groups())
		}
		codes, group := got.name(), got.group
		if got.isMXFP4() {
			group = mxGroup
		} else if !got.signed && !got.floating {
			codes = "u" + codes
		}
		spelled := fmt.Sprintf("v%d %d %d %s %d %s %v %v", 1+ops.Bit(got.floating), got.n, got.k, codes, group, zeroNames[got.zeros], got.scales, got.dtype)
		if again, err := parseFormat(ops.Arg{Kind: ops.Text, Text: spelled}); err != nil || again != got {
			t.Errorf("%q gave %+v, but %q gives %+v, %v", text, got, spelled, again, err)
		}
	})
}
