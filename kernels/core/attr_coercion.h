#pragma once

#include "kernels/core/op.h"

namespace kernelserve {

// `value` in the type that `def` declares, where nothing is lost: 1 for a float, 2.0 for an
// int, text for any of them. A dtype comes back as its canonical name.
Result<AttrValue> CoerceAttr(const AttrDef& def, const AttrValue& value);

// Fills the attributes of a problem that has its operator: these, coerced, and then the defaults.
Status BindAttrs(const Attrs& attrs, Problem& problem);

}  // namespace kernelserve
