package user

import (
	"regexp"
	"strconv"
	"strings"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/tensor"
)

// Variable is a __device__ or __constant__ variable, as an array.
type Variable struct {
	Address driver.Address `json:"address"`
	Type    tensor.DType   `json:"type"`
	Shape   []int64        `json:"shape"`
	Const   bool           `json:"const"`
}

var variableLine = regexp.MustCompile(`(?m)^(?:\.visible |\.weak )?\.(?:global|const) [^=;\n]*?([\w$]+)(?:\[\d+\])? ?[=;]`)

// Variables returns the symbols of a module's variables by their qualified names. It leaves out the compiler's own,
// and those that are local to a function.
func Variables(ptx string) map[string]string {
	symbols := map[string]string{}
	for _, match := range variableLine.FindAllStringSubmatch(ptx, -1) {
		name, ok := demangle(match[1])
		if ok && !strings.Contains(name, "$") && !strings.HasPrefix(name, "__") && !strings.HasPrefix(name, "cuda::") {
			symbols[name] = match[1]
		}
	}
	return symbols
}

// Variable finds one in the kernel's module. The compiler tells its type, given the unit that the kernel came from.
// A vector's components are a last axis, as are the bytes of a struct.
func (k *Loaded) Variable(u jit.Unit, name, symbol string) (v Variable, err error) {
	u.Text += probe
	binary, err := k.gpu.Compiler.Build(u, []string{"gk_signature::gk_probe<gk_signature::gk_Variable<decltype(" + name + ")>::gk_type>"})
	if err != nil {
		return v, err
	}
	numbers := codes.FindAllStringSubmatch(binary.Symbols[0], -1)
	element := paramOf(numbers[0][1])
	v = Variable{Type: element.Type, Shape: []int64{}, Const: element.Const}
	for _, match := range numbers[1:] {
		extent, _ := strconv.ParseInt(match[1], 10, 64)
		v.Shape = append(v.Shape, extent)
	}
	if element.indirect {
		v.Type = tensor.Uint64
	} else if v.Type == tensor.Invalid {
		v.Type = tensor.Uint8
	}
	if element.Size != v.Type.Size() {
		v.Shape = append(v.Shape, element.Size/v.Type.Size())
	}
	code := k.cubin
	if k.gpu.Simulated {
		code = []byte(k.ptx)
	}
	err = k.gpu.InModule(code, k.file, func(module driver.Module) (err error) {
		v.Address, err = module.Variable(symbol)
		return err
	})
	return v, err
}
