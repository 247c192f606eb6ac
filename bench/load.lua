-- Sends distinct calls, and checks that each answer is the right one for a call in flight.
-- Arguments: the body, with @ID@, @UUID@ and @REF@ to fill in; the first id; how many refs there
-- are; and the pattern that finds the id in an answer.

local template, refs, id_pattern
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  template, next_id, refs, id_pattern = args[1], tonumber(args[2]), tonumber(args[3]), args[4]
  in_flight, wrong, example = {}, 0, ""
end

-- It begins at random, as a real one does, and ends with the id.
local function uuid(id)
  local start = string.format("%04x%04x", math.random(0, 0xffff), math.random(0, 0xffff))
  return start .. "-7c1e-4b9a-8d52-" .. string.rep("0", 12 - #id) .. id
end

function request()
  local id, ref = string.format("%d", next_id), string.format("%d", next_id % refs)
  next_id, in_flight[id] = next_id + 1, ref
  local values = { ID = id, REF = ref, UUID = template:find("@UUID@", 1, true) and uuid(id) }
  return wrk.format("POST", nil, nil, (template:gsub("@(%u+)@", values)))
end

function response(status, _, body)
  local id = body:match(id_pattern) or ""
  local ref = in_flight[id]
  in_flight[id] = nil
  local is_done = ref and body:find('"done ' .. ref .. '"', 1, true)
  if status ~= 200 or not is_done or body:find('"isError":%s*true') then
    wrong, example = wrong + 1, status .. " " .. body:sub(1, 300):gsub("%s", " ")
  end
end

function done(summary, latency)
  local thread, errors, unanswered = threads[1], summary.errors, {}
  for id in pairs(thread:get("in_flight")) do
    table.insert(unanswered, id)
  end
  print(thread:get("example"))
  print(string.format(
    '{"calls": %d, "micros": %d, "p50": %d, "p99": %d, "worst": %d, "wrong": %d, "broken": %d, '
      .. '"next_id": %d, "unanswered": [%s]}',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), latency.max,
    thread:get("wrong"), errors.connect + errors.read + errors.write + errors.timeout,
    thread:get("next_id"), table.concat(unanswered, ",")
  ))
end
