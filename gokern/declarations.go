package gokern

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// The services that tell Python what has been declared.
func init() {
	services["types"] = func([]Arg) (any, error) { return tensor.Table(), nil }
	services["operations"] = namesOf(func(op *ops.Op) bool { return !op.Internal })
	services["autocast_operations"] = namesOf(func(op *ops.Op) bool { return op.Autocast != nil })
	services["declarations"] = declarations
	services["declaration"] = declaration
	services["check"] = check
}

func namesOf(wanted func(*ops.Op) bool) func([]Arg) (any, error) {
	return func([]Arg) (any, error) {
		var names []string
		for _, op := range ops.All() {
			if wanted(op) {
				names = append(names, op.Name)
			}
		}
		return names, nil
	}
}

// described is an operation as python/gokern/_call/_declarations.py reads it.
type described struct {
	*ops.Op
	Params    []describedParam `json:"params"`
	OneDevice bool             `json:"one_device,omitempty"`
}

type describedParam struct {
	ops.Param
	Accepts string `json:"accepts,omitempty"` // of a setting
}

func describe(op *ops.Op) described {
	d := described{Op: op, OneDevice: op.GPU == nil || op.CPU == nil}
	for _, p := range op.Params {
		d.Params = append(d.Params, describedParam{Param: p})
		if p.Role.IsSetting() {
			d.Params[len(d.Params)-1].Accepts = p.Accepts()
		}
	}
	return d
}

func declarations([]Arg) (any, error) {
	var all []described
	for _, op := range ops.All() {
		all = append(all, describe(op))
	}
	return all, nil
}

// declaration takes a name, which may be an expression's.
func declaration(args []Arg) (any, error) {
	op, err := find(args[0].Text)
	if err != nil {
		return nil, err
	}
	return describe(op), nil
}

// check takes an operation's name and arguments, whose memory it never reads, and refuses them as a call would.
func check(args []Arg) (any, error) {
	op, err := find(args[0].Text)
	if err != nil {
		return nil, err
	}
	if len(args)-1 != len(op.Params) {
		return nil, wrongCount(op, len(args)-1)
	}
	_, err = op.Check(args[1:])
	return nil, err
}
