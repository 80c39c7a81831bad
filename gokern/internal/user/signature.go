package user

import (
	"fmt"
	"regexp"
	"strconv"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// Param is a kernel's parameter. For a pointer, the fields describe what it points to.
type Param struct {
	Type        tensor.DType // of the elements; Invalid for void and for the user's own types
	Size, Align int64        // zero for void
	Pointer     bool
	Const       bool

	anySign  bool // plain char
	indirect bool // points to pointers
}

// character is the number of plain char, which is no [tensor.DType].
const character = 255

var codes = regexp.MustCompile(`Ly(\d+)E`)

// parseSignature reads the probe's symbol, whose numbers kernels/user/signature.cuh defines. It also returns
// where each parameter starts as C lays them out, and where the last ends.
func parseSignature(symbol string) (params []Param, starts []uint16, err error) {
	var size int64
	for _, match := range codes.FindAllStringSubmatch(symbol, -1) {
		p := paramOf(match[1])
		bytes, align := p.Size, max(p.Align, 1)
		if p.Pointer {
			bytes, align = 8, 8
		}
		start := ops.CeilDiv(size, align) * align
		params, starts, size = append(params, p), append(starts, uint16(start)), start+bytes
	}
	if size > ops.MaxParamBytes {
		err = fault.New(fault.Value, "the parameters take %d bytes, but may take at most %d", size, ops.MaxParamBytes)
	}
	return params, append(starts, uint16(size)), err
}

func paramOf(digits string) Param {
	code, _ := strconv.ParseUint(digits, 10, 64)
	p := Param{
		Type: tensor.DType(code), Align: int64(code >> 16 & 0xffff), Size: int64(code >> 32),
		Pointer: code>>8&1 != 0, Const: code>>9&1 != 0, indirect: code>>10&1 != 0,
	}
	if p.Type == character {
		p.Type, p.anySign = tensor.Int8, true
	}
	return p
}

// isNumber reports whether the parameter takes a number, as a pointer, a vector, a struct and FP8 do not.
func (p Param) isNumber() bool {
	return !p.Pointer && p.Type != tensor.Invalid && p.Size == p.Type.Size() && !p.Type.IsFloat8()
}

// String spells the parameter with the element types' names, such as "const float32x4*".
func (p Param) String() string {
	name := p.Type.String()
	switch {
	case p.indirect:
		name = "void*"
	case p.Size == 0:
		name = "void"
	case p.Type == tensor.Invalid:
		name = fmt.Sprintf("struct[%d bytes]", p.Size)
	case p.Size != p.Type.Size():
		name += fmt.Sprint("x", p.Size/p.Type.Size())
	}
	if p.Const && p.Pointer {
		name = "const " + name
	}
	if p.Pointer {
		name += "*"
	}
	return name
}

// holds reports whether an array of the given type is what a pointer points to.
func (p Param) holds(t tensor.DType) bool {
	switch {
	case p.indirect:
		return t == tensor.Int64 || t == tensor.Uint64
	case p.Type == tensor.Invalid || p.Type == t:
		return true
	case p.Type.IsFloat8(): // integers are taken for its codes
		return !t.IsFloat() && !t.IsComplex()
	case t.IsFloat8(): // __nv_fp8_storage_t is unsigned char
		return p.anySign || p.Type == tensor.Uint8
	case p.anySign:
		return t == tensor.Uint8
	case p.Type == tensor.Float32:
		return t == tensor.Complex64 && p.Size == 8
	}
	return p.Type == tensor.Float64 && t == tensor.Complex128 && p.Size == 16
}
